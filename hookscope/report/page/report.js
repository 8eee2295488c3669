const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
// Plotly reads a subset of HTML in labels, and users' text has to stay text.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const short = (text) => plain(text.length > 28 ? text.slice(0, 27) + "…" : text);

const PALETTE = ["#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7b4fb5", "#8c6d31", "#b5b500", "#0072b2", "#e69f00", "#333333"];
const colors = new Map(Object.entries({
  bare: "#7a8594", context: "#0072b2", control: "#e69f00", right: "#009e73", wrong: "#d55e00", probe: "#0072b2",
  shuffled: "#7a8594", own: "#333333", "context mean": "#0072b2", "control mean": "#e69f00", random: "#9aa4b1",
}));
let dealt = 0;
function colorOf(name) {
  if (!colors.has(name)) colors.set(name, PALETTE[dealt++ % PALETTE.length]);
  return colors.get(name);
}

function draw(target, traces, layout) {
  const base = { height: 310, margin: { l: 55, r: 10, t: 55, b: 45 }, font: { family: "system-ui, sans-serif", size: 12 } };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage"]] }; // more would cover the titles
  // Drawn once all panels of a row are there, so that each knows its width.
  queueMicrotask(() => Plotly.react(target, traces, { ...base, ...layout }, config));
}
const panel = (id) => byId(id).appendChild(document.createElement("div"));
const title = (text) => ({ text, font: { size: 14 }, x: 0.02, y: 0.97, yanchor: "top" });
const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };

// `final` has no layer number of its own: it stands a little after the last one.
function layerAxis(points) {
  const layers = points.filter((name) => name !== "final").map(Number);
  const last = Math.max(0, ...layers), step = Math.ceil(layers.length / 7);
  const x = points.map((name) => (name === "final" ? last + Math.max(1, last / 9) : Number(name)));
  const ticks = points.map((_, n) => n).filter((n) => n % step === 0 || points[n] === "final");
  return [x, { title: { text: "Layer" }, tickvals: ticks.map((n) => x[n]), ticktext: ticks.map((n) => points[n]), tickangle: 0, zeroline: false }];
}

function lines(id, heading, points, curves, yaxis = {}) {
  const [x, xaxis] = layerAxis(points);
  const traces = curves.flatMap(({ name, mean, low, high }) => {
    const color = colorOf(name), shared = { legendgroup: name, name: short(name) };
    const line = { ...shared, x, y: mean, text: points, mode: "lines+markers", line: { color }, marker: { size: 4 }, hovertemplate: "%{text}: %{y}" };
    if (!low || low.includes(null)) return [line];
    const band = { x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()], fill: "toself", fillcolor: color + "2b" };
    return [{ ...shared, ...band, mode: "none", showlegend: false, hoverinfo: "skip" }, line];
  });
  draw(panel(id), traces, { title: title(heading), xaxis, yaxis, legend, showlegend: true });
}

function drawStudy(study) {
  const metrics = { cosine: "Cosine distance", standardised: "Standardised cosine distance", relative_l2: "Relative L2 distance" };
  for (const site of study.sites) {
    for (const [metric, heading] of Object.entries(metrics)) {
      lines("drift", heading + (site.name === "resid" ? "" : ", " + short(site.name)), site.points, site.metrics[metric]);
    }
  }
  lines("controls", "Context to controls, less control to control", data.points, study.oddness);
  lines("controls", "Mean cosine between two tasks' shifts", data.points, study.shared);

  const rows = study.tasks.map((_, n) => n), named = rows.length <= 80;
  draw(byId("heat"), [{
    type: "heatmap", z: study.drift, x: data.points, y: rows, colorscale: "Viridis", colorbar: { thickness: 12, title: { text: "cosine" } },
    text: study.tasks.map((name) => data.points.map(() => plain(name))), hovertemplate: "%{text}<br>layer %{x}: %{z}<extra></extra>",
  }], {
    height: 80 + Math.min(rows.length * 14 + 40, named ? 1200 : 600), margin: { t: 10, b: 45, r: 10 },
    xaxis: { type: "category", title: { text: "Layer" } },
    yaxis: { autorange: "reversed", automargin: true, zeroline: false, ticks: "", tickfont: { size: 10 },
      ...(named ? { tickvals: rows, ticktext: study.tasks.map(short) } : { title: { text: "Task" } }) },
  });

  if (study.outcomes.length) lines("correctness", "Drift, by the answer with context", data.points, study.outcomes);
  if (study.gain) {
    const { point, values, correct } = study.gain;
    const color = correct.map((right) => colorOf(right === null ? "bare" : right ? "right" : "wrong"));
    const dots = { x: study.drift.map((row) => row[point]), y: values, text: study.tasks.map(plain), mode: "markers", marker: { color } };
    draw(panel("correctness"), [{ ...dots, hoverinfo: "text" }], {
      title: title("Gain in the gold answer's log-probability"), xaxis: { title: { text: "Drift at layer " + data.points[point] } },
    });
  }
  if (study.probe) lines("correctness", "Predicting right answers: balanced accuracy", data.points, study.probe, { range: [0, 1] });
  for (const [measure, heading] of [["kl", "Restored: the next-token distribution"], ["logprob", "Restored: the gold answer's log-probability"]]) {
    if (study.causal?.[measure]) lines("causal", heading, study.causal.points, study.causal[measure], { tickformat: ".0%" });
  }
}

// Rows by colour: a scale for many numbers, else the commonest values and "other".
function colorGroups({ color, hover, colorTitle }) {
  const all = hover.map((_, n) => n);
  if (!color) return [{ name: "rows", rows: all, marker: { color: "#0072b2" } }];
  const groups = new Map();
  for (const n of all) groups.set(color[n] ?? "(empty)", [...(groups.get(color[n] ?? "(empty)") ?? []), n]);
  if (groups.size > 10 && color.every((value) => value === null || Number.isFinite(Number(value)))) {
    const values = color.map((value) => (value === null ? null : Number(value)));
    return [{ name: "rows", rows: all, marker: { color: values, colorscale: "Viridis", colorbar: { thickness: 12, title: { text: short(colorTitle) } } } }];
  }
  const sorted = [...groups].sort((a, b) => b[1].length - a[1].length), rest = sorted.splice(10).flatMap(([, rows]) => rows);
  const found = sorted.map(([name, rows]) => ({ name, rows, marker: { color: colorOf(name) } }));
  return rest.length ? [...found, { name: "(other)", rows: rest, marker: { color: "#c5ccd6" } }] : found;
}

function drawScatter(target, view, layer, layout, small) {
  const { group, hover } = data.scatter, places = view.layers[layer], solid = places[0].length === 3;
  const axes = solid ? ["x", "y", "z"] : ["x", "y"], type = solid ? "scatter3d" : "scatter";
  const at = (rows) => Object.fromEntries(axes.map((axis, d) => [axis, rows.map((n) => (n === null ? null : places[n][d]))]));
  const pairs = places.flatMap((_, n) => (n % group ? [n - (n % group), n, null] : []));
  const traces = [{ type, ...at(pairs), mode: "lines", line: { color: "#d5dbe3", width: 1 }, hoverinfo: "skip", showlegend: false }];
  for (const { name, rows, marker } of scatterGroups) {
    const text = rows.map((n) => hover[n].map(plain).join("<br>")), size = solid ? 3 : small ? 5 : 8;
    const showscale = !small && "colorbar" in marker;
    traces.push({ type, ...at(rows), name: short(name), text, hoverinfo: "text", mode: "markers", marker: { ...marker, size, showscale, opacity: 0.85 } });
  }
  const reach = 1.08 * view.layers[layer].flat().reduce((most, value) => Math.max(most, Math.abs(value)), 2);
  const axis = () => ({ range: [-reach, reach], showticklabels: false, zeroline: false, title: { text: "" } });
  draw(target, traces, {
    xaxis: axis(), yaxis: axis(), scene: { xaxis: axis(), yaxis: axis(), zaxis: axis(), aspectmode: "cube" }, uirevision: view.name,
    margin: { l: 5, r: 5, t: 30, b: 5 }, legend, showlegend: !small && scatterGroups.length > 1, ...layout,
  });
}

if (data.study) drawStudy(data.study);
const scatterGroups = colorGroups(data.scatter), views = data.scatter.views, last = data.points.length - 1;
const multiples = [...new Set([0.15, 0.5, 0.9].map((share) => Math.round(share * last)))].map((layer) => [layer, panel("multiples")]);
function showLayer() {
  byId("layer-name").textContent = data.points[byId("layer").value];
  drawScatter(byId("scatter"), views[byId("view").selectedIndex], Number(byId("layer").value), { height: 520 });
}
function showView() {
  const flat = views[byId("view").selectedIndex & ~1];  // each method's 2D view comes first
  for (const [layer, target] of multiples) drawScatter(target, flat, layer, { height: 260, title: title(flat.name + ", layer " + data.points[layer]) }, true);
  showLayer();
}
byId("view").append(...views.map(({ name }) => new Option(name)));
Object.assign(byId("layer"), { max: last, value: Math.round(0.7 * last), oninput: showLayer });
byId("view").onchange = showView;
showView();
