// The timeline's spans. A lane is one depth of one track. A piece is one span, or a block of merged
// ones; the columns have an entry for each, lane after lane and in time order.

const LANE = 20;
const GROUP = 24;
const GAP = 7;
const UNFINISHED = 1;
const MIXED = 2;

class Lanes {
  constructor({ tracks, names }, columns) {
    Object.assign(this, columns, { names, lanes: [], groups: [], tracks, matches: null });
    this.colours = names.map(colourOf);
    let [first, y] = [0, 0];
    for (const track of tracks) {
      if (track.group !== this.groups.at(-1)?.name) {
        this.groups.push({ name: track.group, y });
        y += GROUP + 3;
      }
      track.y = y;
      for (const count of track.lanes) {
        this.lanes.push({ track, y, first, stop: first + count });
        for (let i = first + 1; i < first + count; i++) this.start[i] += this.start[i - 1];
        first += count;
        y += LANE;
      }
      y += GAP;
    }
    this.height = y;
    const { count, busy, length } = this;
    this.filled = length.map((ns, i) => (count[i] > 1 ? Math.min(busy[i], ns) : ns));
    this.weight = new Float64Array(length.length); // a shared pixel takes its heaviest piece's colour
    this.highlight(null);
  }

  /** The first piece of a lane that does not end before a time. */
  firstFrom({ first, stop }, ns) {
    while (first < stop) {
      const middle = (first + stop) >> 1;
      if (this.start[middle] + this.length[middle] < ns) first = middle + 1;
      else stop = middle;
    }
    return first;
  }

  /** The piece at a time, or else the nearest within `slack`, or -1. */
  pieceAt(lane, ns, slack) {
    let [best, nearest] = [-1, slack];
    for (let i = this.firstFrom(lane, ns - slack); i < lane.stop && this.start[i] <= ns + slack; i++) {
      const distance = Math.max(this.start[i] - ns, ns - this.start[i] - this.length[i], 0);
      if (distance <= nearest) [best, nearest] = [i, distance];
    }
    return best;
  }

  /** A brief title leaves out the module. */
  title(i, isBrief = false) {
    const key = this.names[this.name[i]];
    const text = isBrief ? key.name.replace(/^([\w<>]+\.)+(?=[a-z_])/i, "") : key.name;
    const name = (key.kind === "compile" ? "compiling " : "") + (text || "(no name)");
    if (this.count[i] === 1) return name;
    return this.flags[i] & MIXED ? `${whole(this.count[i])} spans` : `${whole(this.count[i])} \u00d7 ${name}`;
  }

  /** Dim every name but those that pass a test. With no test, dim none. */
  highlight(test) {
    this.matches = test && this.names.map(test);
    for (let i = 0; i < this.weight.length; i++) {
      this.weight[i] = (this.filled[i] + 1) * (this.matches?.[this.name[i]] ? 1e18 : 1);
    }
  }

  isMatch(i) {
    return !this.matches || this.matches[this.name[i]];
  }
}
