// What the pages with a list of tasks share.

// A search compares texts in this form, so that case, accents and runs of white space do not matter.
const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").replace(/\s+/g, " ").toLowerCase();

// A link to a task opens it. `showAll` clears the filters, in case they hide it.
function followLinks(showAll) {
  function follow(hash) {
    const target = document.getElementById(hash.slice(1));
    if (target?.matches("details")) {
      if (target.hidden) showAll();
      target.open = true;
    }
    return target;
  }
  addEventListener("hashchange", () => follow(location.hash)?.scrollIntoView());
  // A link to the address that the page already has changes no hash.
  document.addEventListener("click", ({ target }) => target.matches("a[href^='#']") && follow(target.hash));
  // Plots above the target grow as they are drawn, so the page scrolls once they are there.
  requestAnimationFrame(() => follow(location.hash)?.scrollIntoView());
}
