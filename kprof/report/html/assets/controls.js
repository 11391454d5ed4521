// The timeline's controls: the wheel, the pointer, pinching, keys, buttons and the search box.
// `view` is the Timeline.

const WHEEL_UNIT_PIXELS = [1, 20, 400]; // by a wheel event's deltaMode: pixels, lines or pages
const MAX_CLICK_TRAVEL = 4; // a pointer that moves this many pixels is dragging, not clicking

function connectControls(view) {
  connectWheel(view);
  connectPointers(view);
  connectKeysAndButtons(view);
  connectSearch(view);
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
      // Let the page scroll as usual over the track names, or when fully zoomed out already.
      const cannotZoomOut = view.visibleNs >= view.data.end_ns && event.deltaY > 0;
      if (!event.ctrlKey && (plotX(event) < view.scale.left || cannotZoomOut)) return;
      // A pinch on a touchpad arrives as wheel events with ctrlKey set, and with small deltas.
      const sensitivity = event.ctrlKey ? 0.01 : 0.003;
      view.zoom(Math.exp(clamp(event.deltaY * unit * sensitivity, -1, 1)), timeUnder(view, event));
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

  function tooltipLines(event) {
    if (event.target === byId("levels")) {
      const space = view.spaces[Math.floor(event.offsetY / MEMORY_TRACK_HEIGHT)];
      return space ? describeLiveBytes(space, timeUnder(view, event)) : null;
    }
    const hit = barUnder(event);
    return hit ? view.describe(hit) : null;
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
    if (wasPressed && travel < MAX_CLICK_TRAVEL) view.select(barUnder(event));
  };
  plot.onpointercancel = (event) => pressed.delete(event.pointerId);
  plot.onpointerleave = hideTooltip;
  plot.ondblclick = () => view.zoomToSelected();
}

function connectKeysAndButtons(view) {
  const commands = [
    { keys: ["+", "=", "w"], button: "zoom-in", run: () => view.zoom(0.5) },
    { keys: ["-", "s"], button: "zoom-out", run: () => view.zoom(2) },
    { keys: ["0", "home"], button: "zoom-reset", run: () => view.show(0, Infinity) },
    { keys: ["arrowleft", "a"], run: () => view.pan(-0.2 * view.visibleNs) },
    { keys: ["arrowright", "d"], run: () => view.pan(0.2 * view.visibleNs) },
    { keys: ["n"], run: () => view.moveSelection(1, 0) },
    { keys: ["p"], run: () => view.moveSelection(-1, 0) },
    { keys: ["arrowdown"], run: () => view.moveSelection(0, 1) },
    { keys: ["arrowup"], run: () => view.moveSelection(0, -1) },
    { keys: ["enter"], run: () => view.zoomToSelected() },
    { keys: ["escape"], run: () => view.select(null) },
  ];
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
  input.oninput = () => {
    const query = input.value.toLowerCase();
    view.highlight(query ? ({ name }) => name.toLowerCase().includes(query) : null);
  };
  input.onkeydown = ({ key }) => {
    if (key === "Enter" && view.selectLongest()) view.zoomToSelected();
  };
}

/** Highlight a row's spans, select the longest, and scroll the page to the timeline. */
function locateRow(view, row) {
  jumpTo("timeline", () => {
    byId("find").value = row.name;
    view.highlight(({ name, kind }) => name === row.name && kind === row.kind);
    view.selectLongest();
    focusOn(byId("plot"));
  });
}
