// The timeline's data and vertical layout.
//
// A lane is one nesting depth of one track. A bar is one span or mark, or several that were merged.
// A bar is identified by its index in the columns, which list the lanes in turn, each in time order:
//   start, length   in nanoseconds
//   count           the number of spans in the bar
//   busy            the sum of their durations, for a merged bar
//   name            an index into `names`
//   flags           UNFINISHED and MIXED

const LANE_HEIGHT = 20;
const GROUP_HEIGHT = 24; // of the heading above each process's tracks
const TRACK_GAP = 7;
const UNFINISHED = 1;
const MIXED = 2; // the merged spans have different names
const HIGHLIGHT_WEIGHT = 1e18; // so that a highlighted bar outweighs any other

class Lanes {
  constructor({ tracks, names }, columns) {
    Object.assign(this, columns, { names, lanes: [], groups: [], tracks, matches: null });
    this.colours = names.map(colourOf);
    let first = 0;
    let y = 0;
    for (const track of tracks) {
      if (track.group !== this.groups.at(-1)?.name) {
        this.groups.push({ name: track.group, y });
        y += GROUP_HEIGHT + 3;
      }
      track.y = y;
      for (const barCount of track.lanes) {
        this.lanes.push({ track, y, first, stop: first + barCount });
        // Each start is stored relative to the previous one in its lane.
        for (let bar = first + 1; bar < first + barCount; bar++) this.start[bar] += this.start[bar - 1];
        first += barCount;
        y += LANE_HEIGHT;
      }
      y += TRACK_GAP;
    }
    this.height = y;
    const { count, busy, length } = this;
    // The nanoseconds of each bar that spans cover. A merged bar has gaps between its spans.
    this.covered = length.map((ns, bar) => (count[bar] > 1 ? Math.min(busy[bar], ns) : ns));
    // When bars share a pixel, it takes the colour of the one with the greatest weight.
    this.weight = new Float64Array(length.length);
    this.highlight(null);
  }

  /** The first bar of a lane that ends at or after a time, found by binary search. */
  firstBarFrom({ first, stop }, ns) {
    while (first < stop) {
      const middle = (first + stop) >> 1;
      if (this.start[middle] + this.length[middle] < ns) first = middle + 1;
      else stop = middle;
    }
    return first;
  }

  /** The bar of a lane at a time, or else the nearest within `toleranceNs`, or else -1. */
  barAt(lane, ns, toleranceNs) {
    let nearest = -1;
    let nearestDistance = toleranceNs;
    let bar = this.firstBarFrom(lane, ns - toleranceNs);
    for (; bar < lane.stop && this.start[bar] <= ns + toleranceNs; bar++) {
      const distance = Math.max(this.start[bar] - ns, ns - this.start[bar] - this.length[bar], 0);
      if (distance <= nearestDistance) {
        nearest = bar;
        nearestDistance = distance;
      }
    }
    return nearest;
  }

  /** The text on a bar. */
  title(bar, withoutModule = false) {
    const key = this.names[this.name[bar]];
    const text = withoutModule ? key.name.replace(/^([\w<>]+\.)+(?=[a-z_])/i, "") : key.name;
    const isCompiling = key.kind === "compile" && key.name !== "numba start-up";
    const name = (isCompiling ? "compiling " : "") + (text || "(no name)");
    if (this.count[bar] === 1) return name;
    const count = withCommas(this.count[bar]);
    return this.flags[bar] & MIXED ? `${count} spans` : `${count} \u00d7 ${name}`;
  }

  /** Dim the bars whose {name, kind, space} fails `predicate`. If it is null, dim none. */
  highlight(predicate) {
    this.matches = predicate ? this.names.map(predicate) : null;
    for (let bar = 0; bar < this.weight.length; bar++) {
      this.weight[bar] = (this.covered[bar] + 1) * (this.matches?.[this.name[bar]] ? HIGHLIGHT_WEIGHT : 1);
    }
  }

  isDimmed(bar) {
    return this.matches !== null && !this.matches[this.name[bar]];
  }
}
