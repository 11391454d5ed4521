// Drawing the timeline's lanes and track names.
//
// Each lane is first reduced to one row of device pixels, which is then stretched to the lane's
// height. So the number of canvas calls does not grow with the number of bars.

const MIN_LABELLED_WIDTH = 30; // a bar narrower than this has no text
const MIN_SEPARATED_WIDTH = 4; // a bar wider than this is followed by a gap of one pixel
const DARK_TEXT = "#10151c";
const DIMMED_ALPHA = 40;
const MIN_ALPHA = 72; // of a pixel that spans hardly cover, so that even the shortest span is visible
const UNDERLINE_HEIGHT = 3; // of the solid line under highlighted bars, however little of the time they fill

const pixelRowCanvas = document.createElement("canvas");
let stripePattern = null;

/** Draw the lanes that are visible in a window `height` tall, scrolled down to `top`. */
function drawLanes(context, lanes, scale, top, height) {
  const visible = lanes.lanes.filter(({ y }) => y + LANE_HEIGHT > top && y < top + height);
  const ratio = devicePixelRatio;
  const width = Math.round((scale.right - scale.left) * ratio);
  if (!visible.length || width < 1) return;
  // Each lane has a row of the image. After all of those, each has another for its underline.
  const image = new ImageData(width, visible.length * 2);
  const imageRow = (index) => image.data.subarray(index * width * 4);
  const pixelRows = visible.map((lane, index) => {
    const pixelRow = rasteriseLane(lanes, lane, scale, width);
    colourPixels(lanes, pixelRow, imageRow(index), imageRow(visible.length + index));
    return pixelRow;
  });
  pixelRowCanvas.width = width;
  pixelRowCanvas.height = image.height;
  pixelRowCanvas.getContext("2d").putImageData(image, 0, 0);
  pixelRows.forEach(({ isMerged, labels }, index) => {
    const y = visible[index].y - top;
    context.drawImage(pixelRowCanvas, 0, index, width, 1, scale.left, y, width / ratio, LANE_HEIGHT - 1);
    drawStripes(context, isMerged, scale.left, y);
    if (lanes.highlighted) {
      const underline = [scale.left, y + LANE_HEIGHT - 1 - UNDERLINE_HEIGHT, width / ratio, UNDERLINE_HEIGHT];
      context.drawImage(pixelRowCanvas, 0, visible.length + index, width, 1, ...underline);
    }
    for (const { bar, left, right } of labels) {
      context.fillStyle = labelColour(lanes, bar);
      const maxWidth = (right - left) / ratio - 7;
      const title = lanes.title(bar, textWidth(context, lanes.title(bar)) > maxWidth);
      drawTruncated(context, title, scale.left + left / ratio + 4, y + LANE_HEIGHT / 2, maxWidth);
    }
  });
}

/** Dark text on an opaque bar, and the theme's colours on one that lets the background through. */
function labelColour(lanes, bar) {
  if (lanes.isDimmed(bar)) return theme.dim;
  const isOpaque = lanes.covered[bar] > 0.7 * lanes.length[bar];
  return isOpaque ? DARK_TEXT : theme.text;
}

/**
 * Reduce a lane to `width` device pixels. Return:
 *   coverage   for each pixel, the fraction of its time that spans cover; only highlighted ones, if any are
 *   owner      for each pixel, the bar whose colour it takes, or -1
 *   isMerged   for each pixel, 1 if it has a merged bar; a 0 follows the last pixel
 *   labels     the bars that are wide enough for text, with their left and right pixels
 */
function rasteriseLane(lanes, lane, scale, width) {
  const { start, length, covered, weight, count, highlighted } = lanes;
  const { from, to } = scale;
  const { stop } = lane;
  const ratio = devicePixelRatio;
  const pixelsPerNs = width / (to - from);
  const coverage = new Float32Array(width);
  const owner = new Int32Array(width).fill(-1);
  const ownerWeight = new Float64Array(width);
  const isMerged = new Uint8Array(width + 1);
  const labels = [];
  let bar = lanes.firstBarFrom(lane, from);
  while (bar < stop && start[bar] <= to) {
    const left = Math.max((start[bar] - from) * pixelsPerNs, 0);
    const firstPixel = Math.min(Math.floor(left), width - 1);
    const pixelEndNs = from + (firstPixel + 1) / pixelsPerNs;
    if (start[bar] >= from && start[bar] + length[bar] <= pixelEndNs) {
      // The fast path, for most bars of a large trace: take all that lie within this one pixel.
      let heaviest = bar;
      let coveredNs = 0;
      let anyMerged = 0;
      for (; bar < stop && start[bar] + length[bar] <= pixelEndNs; bar++) {
        if (!highlighted || highlighted[bar]) coveredNs += covered[bar];
        if (weight[bar] > weight[heaviest]) heaviest = bar;
        if (count[bar] > 1) anyMerged = 1;
      }
      coverage[firstPixel] += coveredNs * pixelsPerNs;
      isMerged[firstPixel] |= anyMerged;
      if (weight[heaviest] > ownerWeight[firstPixel]) {
        ownerWeight[firstPixel] = weight[heaviest];
        owner[firstPixel] = heaviest;
      }
      continue;
    }
    let right = Math.min((start[bar] + length[bar] - from) * pixelsPerNs, width);
    if (right - left > MIN_LABELLED_WIDTH * ratio) labels.push({ bar, left, right });
    if (right - left > MIN_SEPARATED_WIDTH * ratio && right < width) right -= 1;
    const density = lanes.isDimmed(bar) ? 0 : covered[bar] / length[bar] || 0;
    const weightPerPixel = weight[bar] / (length[bar] * pixelsPerNs);
    for (let pixel = firstPixel; pixel < right; pixel++) {
      const overlap = Math.min(right, pixel + 1) - Math.max(left, pixel);
      coverage[pixel] += overlap * density;
      if (count[bar] > 1) isMerged[pixel] = 1;
      if (overlap * weightPerPixel > ownerWeight[pixel]) {
        ownerWeight[pixel] = overlap * weightPerPixel;
        owner[pixel] = bar;
      }
    }
    bar++;
  }
  return { coverage, owner, isMerged, labels };
}

/** Write the RGBA bytes of a rasterised lane into `pixels`, and those of its underline into `underline`. */
function colourPixels(lanes, { coverage, owner }, pixels, underline) {
  let previousBar = -1;
  let colour;
  let fixedAlpha; // null if the alpha depends on each pixel's coverage
  for (let pixel = 0; pixel < owner.length; pixel++) {
    const bar = owner[pixel];
    if (bar < 0) continue;
    if (bar !== previousBar) {
      previousBar = bar;
      colour = lanes.isDimmed(bar) ? GREY : lanes.colours[lanes.name[bar]];
      if (lanes.isDimmed(bar)) fixedAlpha = DIMMED_ALPHA;
      else if (!lanes.length[bar]) fixedAlpha = 255; // a mark
      else fixedAlpha = null;
    }
    pixels[pixel * 4] = colour[0];
    pixels[pixel * 4 + 1] = colour[1];
    pixels[pixel * 4 + 2] = colour[2];
    pixels[pixel * 4 + 3] = fixedAlpha ?? MIN_ALPHA + (255 - MIN_ALPHA) * Math.min(coverage[pixel], 1);
    if (lanes.highlighted?.[bar]) {
      underline.set(colour, pixel * 4);
      underline[pixel * 4 + 3] = 255;
    }
  }
}

/** Draw diagonal stripes over each run of pixels that has merged bars, in a lane that starts at `x`, `y`. */
function drawStripes(context, isMerged, x, y) {
  if (!stripePattern) {
    const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
    const tileContext = Object.assign(tile.getContext("2d"), { fillStyle: "rgba(255, 255, 255, 0.42)" });
    for (let step = 0; step < 6; step++) tileContext.fillRect(step, 5 - step, 1, 1);
    stripePattern = context.createPattern(tile, "repeat");
  }
  context.fillStyle = stripePattern;
  const ratio = devicePixelRatio;
  let left = isMerged.indexOf(1);
  while (left >= 0) {
    const right = isMerged.indexOf(0, left);
    if (right - left > 2) context.fillRect(x + left / ratio, y, (right - left) / ratio, LANE_HEIGHT - 1);
    left = isMerged.indexOf(1, right);
  }
}

/** Draw each process's heading, and each track's name and dividing line. */
function drawTrackNames(context, { groups, tracks, hasNamesAbove }, scale, top, height) {
  for (const { y, name } of groups) {
    if (y + GROUP_HEIGHT < top || y > top + height) continue;
    context.fillStyle = theme.band;
    context.fillRect(0, y - top, scale.right + 8, GROUP_HEIGHT);
    Object.assign(context, { fillStyle: theme.text, font: `600 ${FONT}` });
    drawTruncated(context, name, 10, y - top + GROUP_HEIGHT / 2, scale.right - 20);
  }
  context.font = FONT;
  for (const { y, name, lanes } of tracks) {
    const bottom = y + lanes.length * LANE_HEIGHT - top;
    if (bottom < 0 || y - TRACK_NAME_HEIGHT > top + height) continue;
    context.fillStyle = theme.line;
    context.fillRect(0, bottom + 2, scale.right + 8, 1);
    context.fillStyle = theme.dim;
    if (hasNamesAbove) {
      drawWithBothEnds(context, name, 10, y - top - TRACK_NAME_HEIGHT / 2, scale.right - 10);
      continue;
    }
    // The name stays at the top of the window while the rest of its track scrolls past.
    const nameY = clamp(0, y - top, bottom - LANE_HEIGHT);
    drawWithBothEnds(context, name, 10, nameY + LANE_HEIGHT / 2, scale.left - 14);
  }
}
