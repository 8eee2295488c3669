const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
// Plotly reads a subset of HTML in labels, and users' text has to stay text.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const short = (text, most = 28) => plain(text.length > most ? text.slice(0, most - 1) + "…" : text);
const placeName = (point) => (point === "final" ? "final" : `layer ${point}`);

const PALETTE = ["#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7b4fb5", "#8c6d31", "#b5b500", "#0072b2", "#e69f00", "#333333"];
const colors = new Map(Object.entries({
  bare: "#7a8594", context: "#0072b2", control: "#e69f00", right: "#009e73", wrong: "#d55e00", unclear: "#7a8594", "not graded": "#7a8594",
  own: "#333333", "context mean": "#0072b2", "control mean": "#e69f00", random: "#9aa4b1",
  "right reply": "#009e73", margin: "#7b4fb5", gain: "#cc79a7",
}));
let dealt = 0;
function colorOf(name) {
  if (!colors.has(name)) colors.set(name, PALETTE[dealt++ % PALETTE.length]);
  return colors.get(name);
}

// A swipe or the wheel always scrolls the page: no plot gets to see them. A tap still arrives, as a mouse's click.
for (const type of ["touchstart", "touchmove", "touchend", "wheel"]) {
  addEventListener(type, (event) => event.target.closest?.(".js-plotly-plot") && event.stopPropagation(), { capture: true, passive: true });
}

async function draw(target, traces, layout) {
  const base = { height: 350, margin: { l: 55, r: 15, t: 35, b: 45 }, font: { family: "system-ui, sans-serif", size: 12 }, dragmode: false };
  const buttons = matchMedia("(hover: hover)").matches ? "hover" : false;
  const config = { responsive: true, displaylogo: false, showTips: false, scrollZoom: false, displayModeBar: buttons, modeBarButtons: [["toImage"]] };
  await null; // until all panels of a row are there, so that each knows its width
  return Plotly.react(target, traces, { ...base, ...layout }, config);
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
  const x = points.map((name) => (name === "final" ? last + Math.max(1, Math.ceil(span / 6)) : Number(name)));
  const ticks = [];
  x.forEach((place, n) => { if (!ticks.length || place - x[ticks.at(-1)] >= span / 6 - 1e-9) ticks.push(n); });
  // A tooltip's title is the tick's text with its prefix, which no tick itself shows.
  const labelalias = points.includes("final") ? { [x.at(-1)]: "final", [`Layer ${x.at(-1)}`]: "final" } : {};
  const names = { tickvals: ticks.map((n) => x[n]), tickprefix: "Layer ", showtickprefix: "last", labelalias };
  return [x, { ...labelled("Layer"), ...names, tickangle: 0, zeroline: false }];
}
const depthAxis = () => ({ ...labelled("Relative depth"), range: [-0.02, 1.02], tickformat: ".0%", zeroline: false, unifiedhovertitle: { text: "Depth %{x:.0%}" } });

function curveTraces(x, { name, mean, low, high, text, points }, byDepth) {
  const color = colorOf(name), shared = { legendgroup: name, name: short(name) };
  const tips = text.map((value, n) => `${short(name, 22)}${byDepth ? `, ${placeName(points[n])}<br>` : ": "}${value}`);
  const line = { ...shared, x, y: mean, text: tips, mode: "lines+markers", line: { color }, marker: { size: 4 }, hovertemplate: "%{text}<extra></extra>" };
  if (low.includes(null) || high.includes(null)) return [line];
  const band = { x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()], fill: "toself", fillcolor: color + "2b" };
  return [{ ...shared, ...band, mode: "none", showlegend: false, hoverinfo: "skip" }, line];
}

// One plot of study_plots.py.
function drawCurves(plot) {
  // A curve lacks the layers at which it has nothing to compare. `final` sorts last.
  const points = [...new Set(plot.curves.flatMap((curve) => curve.points))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const [x, xaxis] = plot.byDepth ? [null, depthAxis()] : layerAxis(points);
  const traces = plot.curves.flatMap((curve) => curveTraces(x ? curve.points.map((name) => x[points.indexOf(name)]) : curve.depth, curve, plot.byDepth));
  (plot.levels ?? []).forEach(([name, value], n, all) => {
    const line = { color: "#333333", dash: n + 1 < all.length ? "dash" : "dot", width: 1.2 };
    traces.push({ x: x ?? [0, 1], y: (x ?? [0, 1]).map(() => value), name, mode: "lines", line, hoverinfo: "skip" });
  });
  draw(panel(plot.section), traces, {
    title: title(short(plot.title, 44)), legend, showlegend: true, hovermode: "x unified", hoverdistance: 100, xaxis,
    yaxis: { ...labelled(plot.label), range: plot.range, tickformat: plot.percent ? ".0%" : "", exponentformat: "none" },
  });
}
