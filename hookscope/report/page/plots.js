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
  const base = { height: 330, margin: { l: 55, r: 15, t: 35, b: 45 }, font: { family: "system-ui, sans-serif", size: 12 } };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage"]] }; // more would cover the titles
  // Drawn once all panels of a row are there, so that each knows its width.
  queueMicrotask(() => Plotly.react(target, traces, { ...base, ...layout }, config));
}
const panel = (id) => byId(id).appendChild(document.createElement("div"));
const title = (text) => ({ text, font: { size: 14 }, x: 0.02, y: 0.97, yanchor: "top" });
// Under the plot, where it can wrap without covering the title.
const legend = { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" };

// With room of its own, or the legend would push it onto the ticks.
const labelled = (text) => ({ title: { text, standoff: 8 }, automargin: true });

// `final` has no layer number of its own. It stands after the last one, far enough for its label.
function layerAxis(points) {
  const layers = points.filter((name) => name !== "final").map(Number);
  const last = Math.max(0, ...layers), span = last - Math.min(last, ...layers);
  const x = points.map((name) => (name === "final" ? last + Math.max(1, span / 6) : Number(name)));
  const ticks = [];
  x.forEach((place, n) => { if (!ticks.length || place - x[ticks.at(-1)] >= span / 6 - 1e-9) ticks.push(n); });
  return [x, { ...labelled("Layer"), tickvals: ticks.map((n) => x[n]), ticktext: ticks.map((n) => points[n]), tickangle: 0, zeroline: false }];
}

function curveTraces(x, labels, { name, mean, low, high }) {
  const color = colorOf(name), shared = { legendgroup: name, name: short(name) };
  const line = { ...shared, x, y: mean, text: labels, mode: "lines+markers", line: { color }, marker: { size: 4 }, hovertemplate: "%{text}: %{y}" };
  if (!low || low.includes(null)) return [line];
  const band = { x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()], fill: "toself", fillcolor: color + "2b" };
  return [{ ...shared, ...band, mode: "none", showlegend: false, hoverinfo: "skip" }, line];
}

function lines(id, heading, points, curves, yaxis = {}) {
  const [x, xaxis] = layerAxis(points), traces = curves.flatMap((curve) => curveTraces(x, points, curve));
  draw(panel(id), traces, { title: title(heading), xaxis, yaxis: { automargin: true, ...yaxis }, legend, showlegend: true });
}
