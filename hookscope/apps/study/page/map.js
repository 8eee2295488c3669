// The projections. `chosen` is the task that stands out, and `hidden` has the names that the legend has switched off.
// Plotly keeps a reader's zoom and turn until `resets` changes.
const map = { chosen: null, resets: 0, hidden: new Set(), onChoice: () => {} };

// Rows by colour: a scale for many numbers, else the commonest values and "other".
function colorGroups({ color, hover, colorTitle }) {
  const all = hover.map((_, n) => n);
  if (!color) return [{ name: "rows", rows: all, marker: { color: "#0072b2" } }];
  const groups = new Map();
  for (const n of all) {
    const name = String(color[n] ?? "(empty)");
    (groups.get(name) ?? groups.set(name, []).get(name)).push(n);
  }
  if (groups.size > 10 && color.every((value) => value === null || Number.isFinite(Number(value)))) {
    const values = color.map((value) => (value === null ? null : Number(value)));
    return [{ name: "rows", rows: all, marker: { color: values, colorscale: "Viridis", colorbar: { thickness: 12, title: { text: short(colorTitle) } } } }];
  }
  const sorted = [...groups].sort((a, b) => b[1].length - a[1].length), rest = sorted.splice(10).flatMap(([, rows]) => rows);
  const found = sorted.map(([name, rows]) => ({ name, rows, marker: { color: colorOf(name) } }));
  return rest.length ? [...found, { name: "(other)", rows: rest, marker: { color: "#c5ccd6" } }] : found;
}

const LABEL_PLACES = ["top center", "top right", "bottom center", "middle left", "middle right", "top left"];
const { views, group, hover, tasks: mapped } = data.scatter;
const groups = colorGroups(data.scatter), groupOf = [];
for (const one of groups) for (const n of one.rows) groupOf[n] = one;
const shown = (n) => !map.hidden.has(groupOf[n].name);
const bareOf = (n) => n - (n % group);
const tooltips = hover.map((lines) => lines.map(plain).join("<br>"));
// After a tap a tooltip would stay, and cover the chosen task, which is described under the map anyway.
const hoverinfo = data.study && !matchMedia("(hover: hover)").matches ? "none" : "text";
const currentView = () => views[byId("view").selectedIndex];
const camera = (angle = byId("turn").value * Math.PI / 180) => ({ eye: { x: 1.9 * Math.cos(angle), y: 1.9 * Math.sin(angle), z: 0.9 } });

function mapTraces(places, small) {
  const solid = places[0].length === 3, type = solid ? "scatter3d" : "scatter", size = solid ? 3 : small || places.length > 600 ? 5 : 8;
  const at = (rows) => Object.fromEntries(["x", "y", "z"].slice(0, places[0].length).map((axis, d) => [axis, rows.map((n) => (n === null ? null : places[n][d]))]));
  const points = (rows) => ({ type, ...at(rows), customdata: rows, hovertext: rows.map((n) => tooltips[n]), hoverinfo });
  const links = (rows, line) => ({
    type, ...at(rows.flatMap((n) => (n % group && shown(n) && shown(bareOf(n)) ? [bareOf(n), n, null] : []))),
    mode: "lines", line, hoverinfo: "skip", showlegend: false,
  });
  const all = places.map((_, n) => n), own = all.filter((n) => mapped[bareOf(n) / group] === map.chosen);
  const traces = [links(all, { color: own.length ? "#eef1f5" : "#d5dbe3", width: 1 })];
  for (const { name, rows, marker } of groups) {
    const look = { ...marker, size, showscale: !small && "colorbar" in marker, opacity: own.length ? 0.25 : 0.85 };
    traces.push({ ...points(rows), name: short(name), meta: name, mode: "markers", marker: look, visible: map.hidden.has(name) ? "legendonly" : true });
  }
  if (!own.length) return traces;
  const rows = own.filter(shown), color = rows.map((n) => ("colorbar" in groupOf[n].marker ? "#ffffff" : groupOf[n].marker.color));
  return [...traces, links(own, { color: "#1c2430", width: solid ? 5 : 2 }), {
    ...points(rows), name: "chosen", showlegend: false, mode: small ? "markers" : "markers+text", cliponaxis: false,
    textposition: rows.map((n) => LABEL_PLACES[(n % group) % LABEL_PLACES.length]), textfont: { color: "#1c2430" },
    text: rows.map((n) => short(data.study.conditions[n % group])), marker: { color, size: size + (solid ? 5 : 8), line: { color: "#1c2430", width: 2 } },
  }];
}

function drawMap(target, view, layer, layout, small) {
  // One range for all layers, so that the axes stay still while the layer changes.
  view.reach ??= 1.06 * view.layers.flat(2).reduce((most, value) => Math.max(most, Math.abs(value)), 1);
  const axis = (n) => ({ range: [-view.reach, view.reach], showticklabels: false, zeroline: false, showspikes: false, title: { text: `${view.name.split(" ")[0]} axis ${n}`, standoff: 4 } });
  return draw(target, mapTraces(view.layers[layer], small), {
    xaxis: axis(1), yaxis: axis(2), dragmode: small ? false : "zoom", uirevision: `${view.name} ${map.resets}`, margin: { l: 28, r: 5, t: 30, b: 28 },
    scene: { xaxis: axis(1), yaxis: axis(2), zaxis: axis(3), aspectmode: "cube", dragmode: "turntable", camera: camera(), uirevision: `${byId("turn").value}° ${map.resets}` },
    legend: { itemsizing: "constant", orientation: "h", x: 0, y: 1, yanchor: "bottom", title: { text: short(data.scatter.colorTitle ?? "") } },
    showlegend: !small && groups.length > 1, hoverlabel: { align: "left" }, ...layout,
  });
}

const lastPoint = data.points.length - 1;
const multiples = [...new Set([0.15, 0.5, 0.9].map((share) => Math.round(share * lastPoint)))].map((layer) => [layer, panel("multiples")]);
function showLayer() {
  byId("layer-name").textContent = data.points[byId("layer").value];
  return drawMap(byId("scatter"), currentView(), Number(byId("layer").value), { height: Math.min(540, Math.max(innerWidth, 400)) });
}
function showView() {
  const flat = views[byId("view").selectedIndex & ~1]; // each method's 2D view comes first
  byId("turning").hidden = flat === currentView();
  for (const [layer, target] of multiples) drawMap(target, flat, layer, { height: 260, title: title(`${flat.name}, ${placeName(data.points[layer])}`) }, true);
  return showLayer();
}

function listen(plot) {
  const choose = (point) => point?.customdata === undefined || map.onChoice(mapped[bareOf(point.customdata) / group]);
  plot.on("plotly_legendclick", ({ data: traces, curveNumber }) => {
    map.hidden.delete(traces[curveNumber].meta) || map.hidden.add(traces[curveNumber].meta);
    showView();
    return false;
  });
  plot.on("plotly_legenddoubleclick", () => false);
  // In 3D, Plotly takes the start of a turn for a click, and on a phone a hover too. So a real click chooses the point last reported.
  let hovered, pressed;
  plot.on("plotly_click", ({ points }) => (points[0].data.type === "scatter3d" ? (hovered = points[0]) : choose(points[0])));
  plot.on("plotly_hover", ({ points }) => { hovered = points[0]; });
  plot.on("plotly_unhover", () => { hovered = undefined; });
  plot.addEventListener("pointerdown", (event) => { pressed = event; });
  plot.addEventListener("click", (event) => {
    const still = pressed && Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY) < 6;
    if (still && event.target.tagName === "CANVAS") requestAnimationFrame(() => requestAnimationFrame(() => choose(hovered)));
  });
}

byId("view").append(...views.map(({ name }) => new Option(name)));
Object.assign(byId("layer"), { max: lastPoint, value: Math.round(0.7 * lastPoint), oninput: showLayer });
byId("turn").oninput = showLayer;
byId("view").onchange = showView;
byId("reset").onclick = () => { map.resets++; showLayer(); };
showView().then(listen);
