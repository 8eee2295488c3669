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
    xaxis: { type: "category", title: { text: "Layer" }, tickangle: 0, nticks: 9 },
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
