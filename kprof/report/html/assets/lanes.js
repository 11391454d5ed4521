// The timeline's spans, and painting them. A lane is one depth of one track. A piece is one span, or
// a block of merged ones. Lanes are painted as rows of pixels, so crowded ones cost no more to show.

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
    this.strip = document.createElement("canvas");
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

  title(i) {
    const key = this.names[this.name[i]];
    const name = (key.kind === "compile" ? "compiling " : "") + (key.name || "(no name)");
    if (this.count[i] === 1) return name;
    return this.flags[i] & MIXED ? `${whole(this.count[i])} spans` : `${whole(this.count[i])} \u00d7 ${name}`;
  }

  draw(pen, scale, top, height) {
    const shown = this.lanes.filter(({ y }) => y + LANE > top && y < top + height);
    const ratio = devicePixelRatio;
    const width = Math.round((scale.right - scale.left) * ratio);
    if (!shown.length || width < 1) return;
    const image = new ImageData(width, shown.length);
    const [labels, blocks] = [[], []];
    shown.forEach((lane, row) => {
      const pixels = image.data.subarray(row * width * 4, (row + 1) * width * 4);
      this.paintLane(lane, scale, pixels, lane.y - top, labels, blocks);
    });
    [this.strip.width, this.strip.height] = [width, shown.length];
    this.strip.getContext("2d").putImageData(image, 0, 0);
    shown.forEach(({ y }, row) => {
      pen.drawImage(this.strip, 0, row, width, 1, scale.left, y - top, width / ratio, LANE - 1);
    });
    pen.fillStyle = stripes(pen);
    for (const { left, right, y } of blocks) pen.fillRect(left, y, right - left, LANE - 1);
    for (const { i, x, y, room } of labels) {
      const isFaint = !this.isMatch(i) || this.density(i) < 0.7;
      pen.fillStyle = !isFaint ? "#10151c" : this.isMatch(i) ? theme.text : theme.dim;
      writeWithin(pen, this.title(i), x + 4, y + LANE / 2, room - 7);
    }
  }

  /** How much of a piece its spans fill. */
  density(i) {
    return this.count[i] > 1 && this.busy[i] < this.length[i] ? this.busy[i] / this.length[i] : 1;
  }

  isMatch(i) {
    return !this.matches || this.matches[this.name[i]];
  }

  paintLane(lane, scale, pixels, y, labels, blocks) {
    const { start, length, count, name, colours } = this;
    const ratio = devicePixelRatio;
    const [width, perNs] = [pixels.length / 4, scale.perNs * ratio];
    const cover = new Float32Array(width);
    const heaviest = new Float32Array(width);
    const owner = new Int32Array(width).fill(-1);
    for (let i = this.firstFrom(lane, scale.from); i < lane.stop && start[i] <= scale.to; i++) {
      const left = Math.max((start[i] - scale.from) * perNs, 0);
      let right = Math.min((start[i] + length[i] - scale.from) * perNs, width);
      if (right < left) continue;
      const room = (right - left) / ratio;
      const x = scale.left + left / ratio;
      if (room > 4 && right < width) right -= 1; // a seam between neighbours
      if (room > 26) labels.push({ i, x, y, room });
      if (count[i] > 1) {
        const last = blocks.at(-1);
        if (last?.y === y && x - last.right < 1) last.right = x + room;
        else blocks.push({ left: x, right: x + room, y });
      }
      const density = this.density(i);
      const favour = this.matches?.[name[i]] ? 1e6 : 1;
      const first = Math.min(Math.floor(left), width - 1);
      for (let pixel = first; pixel === first || pixel < right; pixel++) {
        const part = (Math.min(right, pixel + 1) - Math.max(left, pixel)) * density;
        cover[pixel] += part;
        const weight = (part + 1e-6) * favour;
        if (weight > heaviest[pixel]) [heaviest[pixel], owner[pixel]] = [weight, i];
      }
    }
    for (let pixel = 0; pixel < width; pixel++) {
      const i = owner[pixel];
      if (i < 0) continue;
      const colour = colours[name[i]];
      // However brief a span, it stays visible.
      const strength = length[i] ? 0.5 + 0.5 * Math.min(cover[pixel], 1) : 1;
      pixels[pixel * 4] = colour[0];
      pixels[pixel * 4 + 1] = colour[1];
      pixels[pixel * 4 + 2] = colour[2];
      pixels[pixel * 4 + 3] = 255 * (this.isMatch(i) ? (this.matches ? 1 : strength) : 0.16);
    }
  }

  drawNames(pen, scale, top, height) {
    for (const { y, name } of this.groups) {
      if (y + GROUP < top || y > top + height) continue;
      pen.fillStyle = theme.band;
      pen.fillRect(0, y - top, scale.right + 8, GROUP);
      Object.assign(pen, { fillStyle: theme.text, font: `600 ${FONT}` });
      writeWithin(pen, name, 10, y - top + GROUP / 2, scale.right - 20);
    }
    pen.font = FONT;
    for (const { y, name, lanes } of this.tracks) {
      const bottom = y + lanes.length * LANE - top;
      if (bottom < 0 || y > top + height) continue;
      pen.fillStyle = theme.line;
      pen.fillRect(0, bottom + 2, scale.right + 8, 1);
      pen.fillStyle = theme.dim;
      writeWithin(pen, name, 10, clamp(0, y - top, bottom - LANE) + LANE / 2, scale.left - 14);
    }
  }
}

function stripes(pen) {
  if (!stripes.pattern) {
    const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
    const brush = Object.assign(tile.getContext("2d"), { fillStyle: "rgba(255, 255, 255, 0.42)" });
    for (let step = 0; step < 6; step++) brush.fillRect(step, 5 - step, 1, 1);
    stripes.pattern = pen.createPattern(tile, "repeat");
  }
  return stripes.pattern;
}
