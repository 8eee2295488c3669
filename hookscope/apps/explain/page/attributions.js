const tasks = [...document.querySelectorAll(".task")];
const sourceIn = (task, number) => task.querySelector(`.source[data-source="${number}"]`);

function choose(sentence) {
  const task = sentence.closest(".task"), shading = JSON.parse(sentence.dataset.shading);
  for (const other of task.querySelectorAll(".sentence")) other.setAttribute("aria-pressed", other === sentence);
  for (const source of task.querySelectorAll(".source")) {
    const [colour, nats] = shading[source.dataset.source] ?? ["", ""];
    source.style.background = colour;
    source.classList.remove("shown");
    source.nextElementSibling.textContent = nats && ` ${nats} nats `;
  }
  scrollToFirstSource(sentence)?.scrollIntoView({ block: "nearest" });
}

// A long conversation scrolls in its own box, so that the page need hardly move.
function scrollToFirstSource(sentence) {
  const task = sentence.closest(".task"), box = task.querySelector(".conversation");
  const source = sourceIn(task, sentence.nextElementSibling.querySelector(".cite").dataset.source);
  if (source) box.scrollTop += source.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 4;
  return source;
}

function reveal(cite) {
  choose(cite.closest(".rests").previousElementSibling);
  const source = sourceIn(cite.closest(".task"), cite.dataset.source);
  source?.classList.add("shown");
  source?.scrollIntoView({ block: "center" });
}

// Without the numbers and figures that the page puts between the sources.
function textOf(task) {
  const copy = task.cloneNode(true);
  for (const added of copy.querySelectorAll("sup, .nats, .role, .rests, .remark, .layers, .link, summary span")) added.remove();
  return folded(copy.textContent);
}
const searched = [];

function filter() {
  const kind = document.getElementById("filter").value, words = folded(document.getElementById("search").value).trim();
  tasks.forEach((task, n) => {
    task.hidden = !((!words || (searched[n] ??= textOf(task)).includes(words)) && (!kind || task.dataset.kinds.split(" ").includes(kind)));
  });
  showMatches(tasks.filter((task) => !task.hidden), words);
  document.getElementById("count").textContent = `${tasks.filter((task) => !task.hidden).length} of ${tasks.length}`;
}

function download(name) {
  const pairs = JSON.parse(document.getElementById("downloads").textContent)[name];
  saveLines(name, pairs.flatMap(([start, ends]) => ends.map((end) => `${start},${end}`)));
}

for (const cite of document.querySelectorAll(".cite")) Object.assign(cite, { tabIndex: 0, role: "link" });
document.addEventListener("click", ({ target }) => {
  if (target.closest(".sentence")) choose(target.closest(".sentence"));
  else if (target.matches(".cite")) reveal(target);
  else if (target.dataset.download) download(target.dataset.download);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches(".cite")) reveal(event.target);
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || !event.target.matches(".sentence")) return;
  const sentences = [...event.target.parentElement.querySelectorAll(".sentence")];
  const next = sentences[sentences.indexOf(event.target) + step];
  if (next) {
    event.preventDefault();
    next.focus();
    choose(next);
  }
});
for (const task of tasks) {
  task.addEventListener("toggle", () => {
    const chosen = task.querySelector(".sentence[aria-pressed=true]");
    if (task.open && chosen) scrollToFirstSource(chosen);
  });
}
let closed = [];
addEventListener("beforeprint", () => (closed = tasks.filter((task) => !task.open)).forEach((task) => (task.open = true)));
addEventListener("afterprint", () => closed.forEach((task) => (task.open = false)));
const form = document.querySelector(".filters");
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
followLinks(() => { form.reset(); filter(); });
