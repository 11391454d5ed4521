// Steering the timeline with a wheel, a pointer, two fingers or keys.

function steer(view) {
  const frame = byId("plot");
  const across = (event) => event.clientX - frame.getBoundingClientRect().left;
  const timeAt = (event) => clamp(view.scale.time(across(event)), view.from, view.to);
  const under = (event) => (event.target === view.canvas ? view.at(event.offsetX, event.offsetY) : null);
  const pointers = new Map();
  let travelled = 0;

  function wheel(event) {
    const unit = [1, 20, 400][event.deltaMode];
    if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      view.pan(((event.deltaX || event.deltaY) * unit) / view.scale.perNs);
    } else {
      // Over the tracks' names, or with nothing left to zoom out to, the wheel scrolls as usual.
      const isWhole = view.to - view.from >= view.data.end_ns;
      if (!event.ctrlKey && (across(event) < view.scale.left || (isWhole && event.deltaY > 0))) return;
      const pace = event.ctrlKey ? 0.01 : 0.003; // a touchpad's pinch comes in small steps
      view.zoom(Math.exp(clamp(event.deltaY * unit * pace, -1, 1)), timeAt(event));
    }
    showTip();
    event.preventDefault();
  }

  function hover(event) {
    const found = under(event);
    const space = event.target === byId("levels") && view.spaces[Math.floor(event.offsetY / LEVELS)];
    showTip(event, found ? view.facts(found) : space && levelFacts(space, timeAt(event)));
  }

  function drag(event, last) {
    const other = [...pointers.values()].find((one) => one.pointerId !== event.pointerId);
    pointers.set(event.pointerId, event);
    travelled += Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY);
    if (other) {
      const apart = (one) => Math.max(Math.abs(one.clientX - other.clientX), 10);
      view.zoom(apart(last) / apart(event), timeAt(other));
    } else {
      view.pan((last.clientX - event.clientX) / view.scale.perNs);
      view.scroller.scrollTop += last.clientY - event.clientY;
    }
    showTip();
  }

  frame.addEventListener("wheel", wheel, { passive: false });
  frame.onpointerdown = (event) => {
    if (event.button || event.target.tagName !== "CANVAS") return;
    event.target.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    travelled = 0;
  };
  frame.onpointermove = (event) => {
    const last = pointers.get(event.pointerId);
    if (last) drag(event, last);
    else hover(event);
  };
  frame.onpointerup = (event) => {
    if (pointers.delete(event.pointerId) && travelled < 4) view.select(under(event));
  };
  frame.onpointercancel = (event) => pointers.delete(event.pointerId);
  frame.onpointerleave = () => showTip();
  frame.ondblclick = () => view.zoomToSelected();
  view.scroller.onscroll = () => view.redraw();

  const pan = (part) => view.pan(part * (view.to - view.from));
  const actions = [
    [["+", "=", "w"], () => view.zoom(0.5), "zoom-in"],
    [["-", "s"], () => view.zoom(2), "zoom-out"],
    [["0", "home"], () => view.show(0, Infinity), "zoom-reset"],
    [["arrowleft", "a"], () => pan(-0.2)],
    [["arrowright", "d"], () => pan(0.2)],
    [["n"], () => view.step(1, 0)],
    [["p"], () => view.step(-1, 0)],
    [["arrowdown"], () => view.step(0, 1)],
    [["arrowup"], () => view.step(0, -1)],
    [["enter"], () => view.zoomToSelected()],
    [["escape"], () => view.select(null)],
  ];
  for (const [, action, button] of actions) if (button) byId(button).onclick = action;
  frame.onkeydown = (event) => {
    const found = actions.find(([keys]) => keys.includes(event.key.toLowerCase()));
    if (!found || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    showTip();
    found[1]();
  };

  const find = byId("find");
  find.oninput = () => {
    const wanted = find.value.toLowerCase();
    view.highlight(wanted ? ({ name }) => name.toLowerCase().includes(wanted) : null);
  };
  find.onkeydown = ({ key }) => {
    if (key === "Enter" && view.selectLongest()) view.zoomToSelected();
  };

  return function locate(row) {
    find.value = row.name;
    view.highlight(({ name, kind }) => name === row.name && kind === row.kind);
    view.selectLongest();
    byId("timeline").scrollIntoView();
    frame.focus({ preventScroll: true });
  };
}
