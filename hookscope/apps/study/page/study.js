const study = data.study, taskList = [...document.querySelectorAll("#tasks details")];
const promptOf = (n) => taskList[n].querySelector(".prompt").textContent;
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// One task is chosen on the whole page: in the list over the map, by a click in any plot of tasks, or from its replies.
function chooseTask(n, point) {
  map.chosen = n;
  byId("layer").value = point ?? byId("layer").value;
  byId("task").value = n ?? "";
  for (const line of document.querySelectorAll(".chosen")) line.replaceChildren(...(n === null ? [] : describe(n, point)));
  const row = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: n - 0.5, y1: n + 0.5, line: { color: "#d55e00", width: 2 } };
  Plotly.relayout(byId("heat"), { shapes: n === null ? [] : [row] });
  showView();
}
function describe(n, point) {
  const drift = point === undefined ? "" : ` Its drift at ${placeName(data.points[point])} (cosine distance) is ${Number(study.drift[n][point].toPrecision(3))}.`;
  const note = mapped.includes(n) ? "" : " This task is not in the sample that the map shows.";
  const link = (textContent, href) => make("a", { textContent, href });
  return [
    make("b", { textContent: study.tasks[n] }), `: ${promptOf(n).slice(0, 300)}${drift}${note} `, taskList[n].querySelector(".verdicts").cloneNode(true),
    link("Read its replies", `#task-${n}`), link("See it on the map", "#map"),
  ];
}
map.onChoice = chooseTask;
byId("task").append(...study.tasks.map((name, n) => new Option(`${promptOf(n).slice(0, 70)} (${name.slice(0, 30)})`, n)));
byId("task").onchange = ({ target }) => chooseTask(target.value === "" ? null : Number(target.value));
taskList.forEach((task, n) => {
  task.querySelector("button").onclick = () => { chooseTask(n); byId("map").scrollIntoView(); };
});

function drawHeat() {
  const rows = study.tasks.map((_, n) => n), named = rows.length <= 80, narrow = innerWidth < 600;
  return draw(byId("heat"), [{
    type: "heatmap", z: study.drift, x: data.points, y: rows, colorscale: "Viridis",
    colorbar: { thickness: 10, orientation: "h", y: 1, yanchor: "bottom", title: { text: "Drift (cosine distance)", side: "top" }, exponentformat: "none" },
    text: study.tasks.map((name) => data.points.map((point) => `${short(name)}<br>${placeName(point)}`)), hovertemplate: "%{text}: %{z:.3~r}<extra></extra>",
  }], {
    height: 170 + Math.min(rows.length * 14, named ? 1200 : 600), margin: { t: 10, b: 45, r: 10, l: 10 },
    xaxis: { ...labelled("Layer"), type: "category", tickangle: 0, nticks: narrow ? 6 : 12 },
    yaxis: { ...labelled(named ? "Task" : "Task, by its place in the list"), autorange: "reversed", zeroline: false, ticks: "", tickfont: { size: 10 },
      ...(named ? { tickvals: rows, ticktext: study.tasks.map((name) => short(name, narrow ? 14 : 28)) } : {}) },
  });
}

function drawDots(dots) {
  const outcomes = study.outcomes.map((outcome) => outcome ?? "not graded");
  const traces = ["right", "wrong", "unclear", "not graded"].filter((name) => outcomes.includes(name)).map((name) => {
    const rows = outcomes.flatMap((outcome, n) => (outcome === name && dots.y[n] !== null ? [n] : []));
    const text = rows.map((n) => `${short(study.tasks[n])}<br>${dots.text[n]}`);
    return { name, x: rows.map((n) => dots.x[n]), y: rows.map((n) => dots.y[n]), customdata: rows, text, hoverinfo: "text", mode: "markers", marker: { color: colorOf(name) } };
  });
  const xaxis = { ...labelled(plain(dots.xlabel)), exponentformat: "none", nticks: 5 };
  return draw(panel("correctness"), traces, { title: title(dots.title), xaxis, yaxis: labelled(dots.label), legend, showlegend: true });
}

study.plots.forEach(drawCurves);
drawHeat().then((plot) => plot.on("plotly_click", ({ points }) => chooseTask(...points[0].pointNumber)));
for (const dots of study.dots) drawDots(dots).then((plot) => plot.on("plotly_click", ({ points }) => chooseTask(points[0].customdata, dots.point)));

// The filters. There is a list for each condition, in the order bare, context, control and the rest.
const outcomeLists = [...document.querySelectorAll("#tasks select.outcome")];
// A control is another task's context, so a search leaves it out.
const searched = taskList.map((task) => folded([...task.querySelectorAll(".prompt, .about, .text:not(.seen), mark:not(.control)")].map((part) => part.textContent).join(" ")));
function fits(task, wanted) {
  const outcomes = task.dataset.outcomes.split(",");
  return wanted.every((one, n) => !one || (one === "not right" ? ["wrong", "unclear"] : [one]).includes(outcomes[n]));
}
function filterTasks() {
  const wanted = outcomeLists.map((list) => list.value), kind = byId("kind").value, words = folded(byId("search").value).trim();
  taskList.forEach((task, n) => { task.hidden = !(fits(task, wanted) && (!kind || task.dataset.kind === kind) && searched[n].includes(words)); });
  byId("count").textContent = `Showing ${taskList.filter((task) => !task.hidden).length} of ${taskList.length} tasks.`;
  for (const button of byId("presets").children) button.ariaPressed = wanted.every((one, n) => one === (button.wanted[n] ?? ""));
}
const PRESETS = {
  "All": [], "Wrong bare, right with context": ["wrong", "right"], "Unclear bare, right with context": ["unclear", "right"],
  "Right bare, wrong with context": ["right", "wrong"], "Right both ways": ["right", "right"], "Wrong both ways": ["wrong", "wrong"],
  "Unclear with context": ["", "unclear"],
};
function preset(wanted) {
  outcomeLists.forEach((list, n) => { list.value = wanted[n] ?? ""; });
  byId("kind").value = byId("search").value = "";
  filterTasks();
}
for (const [name, wanted] of outcomeLists.length ? Object.entries(PRESETS) : []) {
  const textContent = `${name} (${taskList.filter((task) => fits(task, wanted)).length})`;
  byId("presets").append(make("button", { textContent, wanted, onclick: () => preset(wanted) }));
}
byId("tasks").addEventListener("input", filterTasks);
filterTasks();
followLinks(() => preset([]));
