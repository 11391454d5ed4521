// The timeline's controls: the wheel, the pointer, pinching, keys, buttons and the search box.
// `view` is the Timeline.

const WHEEL_UNIT_PIXELS = [1, 20, 400]; // by a wheel event's deltaMode: pixels, lines or pages
const MAX_CLICK_TRAVEL = 4; // a pointer that moves this many pixels is dragging, not clicking

function connectControls(view) {
  connectWheel(view);
  connectPointers(view);
  connectKeysAndButtons(view);
  connectSearch(view);
  keepTimelineInUrl(view);
  view.scroller.onscroll = () => view.redraw();
}

const plotX = (event) => event.clientX - byId("plot").getBoundingClientRect().left;
const timeUnder = (view, event) => clamp(view.scale.time(plotX(event)), view.from, view.to);

function connectWheel(view) {
  function onWheel(event) {
    const unit = WHEEL_UNIT_PIXELS[event.deltaMode];
    if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      view.pan(((event.deltaX || event.deltaY) * unit) / view.scale.pixelsPerNs);
    } else {
      // The wheel alone scrolls, as everywhere else. A pinch on a touchpad arrives with ctrlKey set.
      if (!event.ctrlKey && !event.metaKey) return;
      view.zoom(Math.exp(clamp(event.deltaY * unit * 0.01, -0.5, 0.5)), timeUnder(view, event));
    }
    hideTooltip();
    event.preventDefault();
  }

  byId("plot").addEventListener("wheel", onWheel, { passive: false });
}

function connectPointers(view) {
  const plot = byId("plot");
  const pressed = new Map(); // the latest event of each pointer that is down, by its id
  let travel = 0; // pixels moved since a pointer went down

  const barUnder = (event) => (event.target === view.canvas ? view.hitTest(event.offsetX, event.offsetY) : null);

  function trackNameUnder({ target, offsetX, offsetY }) {
    const track = target === view.canvas ? view.trackAt(offsetY) : null;
    const isOnName = track && (offsetX < view.scale.left || offsetY + view.scroller.scrollTop < track.y);
    return isOnName ? track : null;
  }

  function tooltipLines(event) {
    if (event.target === byId("levels")) {
      const space = view.spaces[Math.floor(event.offsetY / MEMORY_TRACK_HEIGHT)];
      return space ? describeLiveBytes(space, timeUnder(view, event)) : null;
    }
    const hit = barUnder(event);
    if (hit) return view.describe(hit);
    const track = trackNameUnder(event);
    return track ? [track.name, track.group] : null;
  }

  /** Pan with one pointer, or zoom with two. `previous` is this pointer's previous event. */
  function drag(event, previous) {
    const other = [...pressed.values()].find(({ pointerId }) => pointerId !== event.pointerId);
    pressed.set(event.pointerId, event);
    travel += Math.hypot(event.clientX - previous.clientX, event.clientY - previous.clientY);
    if (other) {
      const distanceToOther = ({ clientX }) => Math.max(Math.abs(clientX - other.clientX), 10);
      view.zoom(distanceToOther(previous) / distanceToOther(event), timeUnder(view, other));
    } else {
      view.pan((previous.clientX - event.clientX) / view.scale.pixelsPerNs);
      view.scroller.scrollTop += previous.clientY - event.clientY;
    }
    hideTooltip();
  }

  plot.onpointerdown = (event) => {
    if (event.button || event.target.tagName !== "CANVAS") return;
    event.target.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, event);
    travel = 0;
  };
  plot.onpointermove = (event) => {
    const previous = pressed.get(event.pointerId);
    if (previous) drag(event, previous);
    else showTooltip(event, tooltipLines(event));
  };
  plot.onpointerup = (event) => {
    const wasPressed = pressed.delete(event.pointerId);
    if (!wasPressed || travel >= MAX_CLICK_TRAVEL) return;
    view.select(barUnder(event));
    const track = trackNameUnder(event); // a finger cannot hover, so a tap shows the whole name
    if (track) byId("selected").textContent = `${track.name}, ${track.group}`;
  };
  plot.onpointercancel = (event) => pressed.delete(event.pointerId);
  plot.onpointerleave = hideTooltip;
  plot.ondblclick = () => view.zoomToSelected();
}

function connectKeysAndButtons(view) {
  const commands = [
    { keys: ["+", "=", "w"], button: "zoom-in", run: () => view.zoomAtSelection(0.5) },
    { keys: ["-", "s"], button: "zoom-out", run: () => view.zoomAtSelection(2) },
    { keys: ["0", "home"], button: "zoom-reset", run: () => view.show(0, Infinity) },
    { keys: ["arrowleft", "a"], run: () => view.pan(-0.2 * view.visibleNs) },
    { keys: ["arrowright", "d"], run: () => view.pan(0.2 * view.visibleNs) },
    { keys: ["n"], run: () => view.moveSelection(1, 0) },
    { keys: ["p"], run: () => view.moveSelection(-1, 0) },
    { keys: ["arrowdown"], run: () => view.moveSelection(0, 1) },
    { keys: ["arrowup"], run: () => view.moveSelection(0, -1) },
    { keys: ["enter"], run: () => view.zoomToSelected() },
  ];
  onEscape(() => {
    hideTooltip();
    view.select(null);
    view.highlightMatches("");
  });
  for (const { button, run } of commands) {
    if (button) byId(button).onclick = run;
  }
  byId("plot").onkeydown = (event) => {
    const command = commands.find(({ keys }) => keys.includes(event.key.toLowerCase()));
    if (!command || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    hideTooltip();
    command.run();
  };
}

function connectSearch(view) {
  const input = byId("find");
  input.oninput = () => view.highlightMatches(input.value);
  input.onkeydown = ({ key }) => {
    if (key === "Enter" && view.selectSlowestMatch()) view.zoomToSelected();
  };
}

/** Keep the visible interval, the tracks' scroll position, the highlight and the selection in the URL. */
function keepTimelineInUrl(view) {
  const { lanes, scroller } = view;
  const initial = [view.from, view.to];
  const interval = () => [view.from, view.to].map(Math.round).join("-");
  const initialInterval = interval();
  function restoreInterval(text) {
    const [from, to] = text.match(/^(\d{1,18})-(\d{1,18})$/)?.slice(1).map(Number) ?? initial;
    view.show(from, to - from);
  }
  keepInUrl("ns", () => (interval() === initialInterval ? "" : interval()), restoreInterval);
  keepInUrl(
    "tracks",
    () => String(Math.round(scroller.scrollTop) || ""),
    (text) => (scroller.scrollTop = Number(text) || 0),
  );
  // Either the text of a search after "~", or the index of a row.
  function saveHighlight() {
    const index = view.rows.indexOf(view.highlightedRow);
    return index >= 0 ? String(index) : byId("find").value && `~${byId("find").value}`;
  }
  function restoreHighlight(text) {
    const row = /^\d+$/.test(text) && view.rows[Number(text)];
    if (row) view.highlightRow(row);
    else view.highlightMatches(text.slice(1));
  }
  keepInUrl("find", saveHighlight, restoreHighlight);
  function restoreSelection(text) {
    const bar = /^\d+$/.test(text) ? Number(text) : -1;
    const lane = lanes.lanes.find(({ first, stop }) => first <= bar && bar < stop);
    view.select(lane ? { lane, bar } : null);
  }
  keepInUrl("span", () => String(view.selected?.bar ?? ""), restoreSelection);
}

/**
 * Jump to the slowest call of a row or of a line of the tree, and highlight the row's other spans.
 * For a `target` that has only a name and a kind, that is the longest such row.
 */
function locateRow(view, target) {
  const hasNameAndKind = ({ name, kind }) => name === target.name && kind === target.kind;
  const row = view.rows.includes(target) ? target : view.rows[target.row] ?? view.rows.find(hasNameAndKind) ?? target;
  jumpTo("timeline", () => {
    view.highlightRow(row);
    if (!view.selectCall(row, target.slowest)) {
      view.select(null);
      byId("selected").textContent = "The timeline does not have this call.";
    }
    focusOn(byId("plot"));
  });
}
