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
const TRACK_NAME_HEIGHT = 17; // of a name above its track, where the window is too narrow to have it beside
const UNFINISHED = 1;
const MIXED = 2; // the merged spans have different names
const HIGHLIGHT_WEIGHT = 1e18; // so that a highlighted bar outweighs any other

/** Whether two rows, or names of bars, have the same name, kind and space. */
const isSameRow = (a, b) => a.name === b.name && a.kind === b.kind && (a.space ?? "") === (b.space ?? "");

class Lanes {
  constructor({ tracks, names }, columns) {
    Object.assign(this, columns, { names, lanes: [], groups: [], tracks });
    this.highlighted = null; // or for each bar, 1 if it is highlighted
    this.colours = names.map(colourOf);
    let first = 0;
    for (const track of tracks) {
      for (const barCount of track.lanes) {
        this.lanes.push({ track, first, stop: first + barCount });
        // Each start is stored relative to the previous one in its lane.
        for (let bar = first + 1; bar < first + barCount; bar++) this.start[bar] += this.start[bar - 1];
        first += barCount;
      }
    }
    const { count, busy, length } = this;
    // The nanoseconds of each bar that spans cover. A merged bar has gaps between its spans.
    this.covered = length.map((ns, bar) => (count[bar] > 1 ? Math.min(busy[bar], ns) : ns));
    // When bars share a pixel, it takes the colour of the one with the greatest weight.
    this.weight = new Float64Array(length.length);
    this.highlight(null);
  }

  /** Set the `y` of each group, track and lane, and the `height` of all. A track's is that of its first lane. */
  layOut(hasNamesAbove) {
    Object.assign(this, { hasNamesAbove, groups: [] });
    let y = 0;
    let laneIndex = 0;
    for (const track of this.tracks) {
      if (track.group !== this.groups.at(-1)?.name) {
        this.groups.push({ name: track.group, y });
        y += GROUP_HEIGHT + 3;
      }
      if (hasNamesAbove) y += TRACK_NAME_HEIGHT;
      track.y = y;
      for (let depth = 0; depth < track.lanes.length; depth++, y += LANE_HEIGHT) this.lanes[laneIndex++].y = y;
      y += TRACK_GAP;
    }
    this.height = y;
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

  /** The {lane, bar} that is or holds a row's `call`, as html/timeline.py describes it, or null. */
  findCall(row, { track, start, length }) {
    let best = null;
    for (const lane of this.lanes) {
      const isPool = lane.track.key === null;
      if (lane.track.key !== track && !isPool) continue;
      for (let bar = this.firstBarFrom(lane, start + length); bar < lane.stop && this.start[bar] <= start; bar++) {
        const hasName = isSameRow(this.names[this.name[bar]], row);
        // Otherwise the bar can only hold the call if it has several names, or its name was left out.
        if (!hasName && !(this.flags[bar] & MIXED) && this.names[this.name[bar]].kind) continue;
        // A call also lies within any call of the same function around it, so prefer the shortest.
        const penalty = 2 * isPool + !hasName;
        const isBetter = !best || (penalty - best.penalty || this.length[bar] - this.length[best.bar]) < 0;
        if (isBetter) best = { lane, bar, penalty };
      }
    }
    return best && { lane: best.lane, bar: best.bar };
  }

  /** The text on a bar. */
  title(bar, withoutModule = false) {
    const key = this.names[this.name[bar]];
    const text = withoutModule ? key.name.replace(/^([\w<>]+\.)+(?=[a-z_])/i, "") : key.name;
    const name = rowTitle(key, text);
    if (this.count[bar] === 1) return name;
    const count = withCommas(this.count[bar]);
    return this.flags[bar] & MIXED ? `${count} spans` : `${count} \u00d7 ${name}`;
  }

  /** Highlight the bars whose entry of `names` is in a set, or whose track is. With null, highlight none. */
  highlight(chosen) {
    const isChosenName = this.names.map((name) => chosen?.has(name));
    this.highlighted = chosen && new Uint8Array(this.weight.length);
    for (const { track, first, stop } of this.lanes) {
      const isChosenTrack = chosen?.has(track);
      for (let bar = first; bar < stop; bar++) {
        const isChosen = isChosenTrack || isChosenName[this.name[bar]];
        if (isChosen) this.highlighted[bar] = 1;
        this.weight[bar] = (this.covered[bar] + 1) * (isChosen ? HIGHLIGHT_WEIGHT : 1);
      }
    }
  }

  isDimmed(bar) {
    return this.highlighted !== null && !this.highlighted[bar];
  }
}
