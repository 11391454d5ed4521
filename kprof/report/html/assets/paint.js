// Painting lanes. Each is first a row of pixels, so a crowded one costs no more calls than a bare one.

const strip = document.createElement("canvas");

function drawLanes(pen, lanes, scale, top, height) {
  const shown = lanes.lanes.filter(({ y }) => y + LANE > top && y < top + height);
  const ratio = devicePixelRatio;
  const width = Math.round((scale.right - scale.left) * ratio);
  if (!shown.length || width < 1) return;
  const image = new ImageData(width, shown.length);
  const rows = shown.map((lane, place) => {
    const row = rowOf(lanes, lane, scale, width);
    colourRow(lanes, row, image.data.subarray(place * width * 4));
    return row;
  });
  [strip.width, strip.height] = [width, shown.length];
  strip.getContext("2d").putImageData(image, 0, 0);
  rows.forEach(({ isMerged, labels }, place) => {
    const y = shown[place].y - top;
    pen.drawImage(strip, 0, place, width, 1, scale.left, y, width / ratio, LANE - 1);
    pen.fillStyle = stripes(pen);
    for (let left = isMerged.indexOf(1), right; left >= 0; left = isMerged.indexOf(1, right)) {
      right = isMerged.indexOf(0, left);
      if (right - left > 2) pen.fillRect(scale.left + left / ratio, y, (right - left) / ratio, LANE - 1);
    }
    for (const { i, left, right } of labels) {
      const isSolid = lanes.filled[i] > 0.7 * lanes.length[i];
      pen.fillStyle = !lanes.isMatch(i) ? theme.dim : isSolid || lanes.matches ? "#10151c" : theme.text;
      const room = (right - left) / ratio - 7;
      const title = lanes.title(i, widthOf(pen, lanes.title(i)) > room);
      writeWithin(pen, title, scale.left + left / ratio + 4, y + LANE / 2, room);
    }
  });
}

/** For each pixel of a lane: how much of it spans cover, whose colour it takes, and if that is merged. */
function rowOf(lanes, lane, scale, width) {
  const { start, length, filled, weight, count } = lanes;
  const { from, to } = scale;
  const [stop, ratio, perNs] = [lane.stop, devicePixelRatio, width / (to - from)];
  const [cover, heaviest] = [new Float32Array(width), new Float64Array(width)];
  const [owner, isMerged, labels] = [new Int32Array(width).fill(-1), new Uint8Array(width + 1), []];
  for (let i = lanes.firstFrom(lane, from); i < stop && start[i] <= to; ) {
    const left = Math.max((start[i] - from) * perNs, 0);
    const first = Math.min(Math.floor(left), width - 1);
    const edge = from + (first + 1) / perNs;
    if (start[i] >= from && start[i] + length[i] <= edge) {
      // Most of a large trace passes through this loop: all that lies within one pixel.
      let [best, ns, merged] = [i, 0, 0];
      for (; i < stop && start[i] + length[i] <= edge; i++) {
        ns += filled[i];
        if (weight[i] > weight[best]) best = i;
        if (count[i] > 1) merged = 1;
      }
      cover[first] += ns * perNs;
      isMerged[first] |= merged;
      if (weight[best] > heaviest[first]) [heaviest[first], owner[first]] = [weight[best], best];
      continue;
    }
    let right = Math.min((start[i] + length[i] - from) * perNs, width);
    if (right - left > 30 * ratio) labels.push({ i, left, right });
    if (right - left > 4 * ratio && right < width) right -= 1; // a seam between neighbours
    const [density, weightOfAll] = [filled[i] / length[i] || 0, weight[i] / (length[i] * perNs)];
    for (let pixel = first; pixel < right; pixel++) {
      const part = Math.min(right, pixel + 1) - Math.max(left, pixel);
      cover[pixel] += part * density;
      if (count[i] > 1) isMerged[pixel] = 1;
      if (part * weightOfAll > heaviest[pixel]) {
        heaviest[pixel] = part * weightOfAll;
        owner[pixel] = i;
      }
    }
    i++;
  }
  return { cover, owner, isMerged, labels };
}

function colourRow(lanes, { cover, owner }, pixels) {
  let last = -1;
  let colour;
  let opacity;
  for (let pixel = 0; pixel < owner.length; pixel++) {
    const i = owner[pixel];
    if (i < 0) continue;
    if (i !== last) {
      last = i;
      colour = lanes.colours[lanes.name[i]];
      opacity = !lanes.isMatch(i) ? 40 : lanes.matches || !lanes.length[i] ? 255 : 0;
    }
    pixels[pixel * 4] = colour[0];
    pixels[pixel * 4 + 1] = colour[1];
    pixels[pixel * 4 + 2] = colour[2];
    pixels[pixel * 4 + 3] = opacity || 128 + 127 * Math.min(cover[pixel], 1); // never too faint to see
  }
}

function drawNames(pen, { groups, tracks }, scale, top, height) {
  for (const { y, name } of groups) {
    if (y + GROUP < top || y > top + height) continue;
    pen.fillStyle = theme.band;
    pen.fillRect(0, y - top, scale.right + 8, GROUP);
    Object.assign(pen, { fillStyle: theme.text, font: `600 ${FONT}` });
    writeWithin(pen, name, 10, y - top + GROUP / 2, scale.right - 20);
  }
  pen.font = FONT;
  for (const { y, name, lanes } of tracks) {
    const bottom = y + lanes.length * LANE - top;
    if (bottom < 0 || y > top + height) continue;
    pen.fillStyle = theme.line;
    pen.fillRect(0, bottom + 2, scale.right + 8, 1);
    pen.fillStyle = theme.dim;
    writeWithin(pen, name, 10, clamp(0, y - top, bottom - LANE) + LANE / 2, scale.left - 14);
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
