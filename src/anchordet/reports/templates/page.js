// All values are precomputed in the page. This script only selects which of them are visible.
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const queryOne = (selector) => document.querySelector(selector);
const INITIAL_EXAMPLE_COUNT = 24;
const EXAMPLE_COUNT_INCREMENT = 96;
const slider = queryOne("#threshold");
const dialog = queryOne("dialog");
const enlarged = queryOne("#enlarged");
let filterTag = "error";
let exampleLimit = INITIAL_EXAMPLE_COUNT;
let openFigure = null;
let isBackdropPressed = false;

function isVisibleAtStep(element, step) {
  if (!element.dataset.steps) return true;
  const [start, stop] = element.dataset.steps.split(" ").map(Number);
  return start <= step && step < stop;
}

function updatePage() {
  const step = slider?.valueAsNumber;
  for (const element of queryAll("[data-values]")) {
    const value = element.dataset.values.split("|")[step];
    if (element.textContent !== value) element.textContent = value;
  }
  for (const overlay of queryAll(".overlay[data-steps]")) overlay.hidden = !isVisibleAtStep(overlay, step);
  for (const row of queryAll(".matrix tbody tr")) {
    const cells = queryAll("td", row);
    const counts = cells.map((cell) => Number(cell.textContent));
    const total = counts.reduce((sum, count) => sum + count, 0);
    cells.forEach((cell, column) => {
      cell.style.setProperty("--shade", 0.6 * Math.sqrt(counts[column] / (total || 1)));
      cell.classList.toggle("empty", !counts[column]);
    });
  }
  if (!queryOne("#examples")) return;
  let matchCount = 0;
  for (const figure of queryAll("#examples figure")) {
    const isMatch = figure.dataset.tags.split(" ").includes(filterTag) && isVisibleAtStep(figure, step);
    figure.hidden = !isMatch || ++matchCount > exampleLimit;
  }
  queryOne("#more").hidden = matchCount <= exampleLimit;
  queryOne("#no-examples").hidden = matchCount > 0;
}

function filterExamples(button) {
  filterTag = button.dataset.filter;
  exampleLimit = INITIAL_EXAMPLE_COUNT;
  queryOne("#filter-title").textContent = button.title;
  updatePage();
  queryOne("#examples").focus({ preventScroll: true });
  queryOne("#filter-title").parentElement.scrollIntoView();
}

function showMoreExamples() {
  const shownCount = queryAll("#examples figure:not([hidden])").length;
  exampleLimit += EXAMPLE_COUNT_INCREMENT;
  updatePage();
  const firstNew = queryAll("#examples figure:not([hidden])")[shownCount];
  (firstNew.querySelector(".image") ?? queryOne("#examples")).focus();
}

function enlargeFigure(figure) {
  openFigure = figure;
  const copy = figure.cloneNode(true);
  const stage = Object.assign(document.createElement("div"), { className: "stage" });
  stage.append(copy.querySelector(".image"));
  copy.prepend(stage);
  const overview = copy.querySelector(".overview");
  const template = document.getElementById(overview?.dataset.overview || null);
  if (template) overview.prepend(template.content.cloneNode(true));
  if (overview) copy.append(overview);
  enlarged.replaceChildren(copy);
  enlarged.classList.toggle("crop", figure.parentElement.classList.contains("small"));
  if (dialog.open) return;
  dialog.showModal();
  // The open dialog is a history entry, so that Back closes it.
  if (!history.state?.enlarged) history.pushState({ enlarged: true }, "");
}

function isOnBackdrop({ target, clientX, clientY }) {
  const { left, top, right, bottom } = dialog.getBoundingClientRect();
  return target === dialog && (clientX < left || clientX > right || clientY < top || clientY > bottom);
}

function showAdjacentFigure(offset) {
  const figures = queryAll("figure:not([hidden]):has(.image)", openFigure.parentElement);
  enlargeFigure(figures.at((figures.indexOf(openFigure) + offset) % figures.length));
}

// Zoom in on the clicked point, or on the centre for a keyboard event.
function toggleZoom(image, event) {
  const { left, top, width, height } = image.getBoundingClientRect();
  image.classList.toggle("zoomed");
  const stage = image.parentElement;
  const fromKeyboard = event.detail === 0;
  stage.scrollTo(
    (fromKeyboard ? 0.5 : (event.clientX - left) / width) * image.offsetWidth - stage.clientWidth / 2,
    (fromKeyboard ? 0.5 : (event.clientY - top) / height) * image.offsetHeight - stage.clientHeight / 2,
  );
}

// A drag that selects text and ends on the backdrop also fires a click there.
document.addEventListener("pointerdown", (event) => (isBackdropPressed = isOnBackdrop(event)));
document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (isBackdropPressed && isOnBackdrop(event)) dialog.close();
  else if (button?.matches("dialog .image")) toggleZoom(button, event);
  else if (button?.matches(".image")) enlargeFigure(button.closest("figure"));
  else if (button?.matches("[data-offset]")) showAdjacentFigure(Number(button.dataset.offset));
  else if (button?.matches("[data-filter]")) filterExamples(button);
  else if (button?.matches("#more")) showMoreExamples();
});
dialog.addEventListener("close", () => {
  if (dialog.open) return; // reopened before this event arrived
  openFigure.querySelector(".image").focus();
  if (history.state?.enlarged) history.back();
});
window.addEventListener("popstate", () => {
  if (!history.state?.enlarged) dialog.close();
  else if (openFigure && !openFigure.hidden) enlargeFigure(openFigure);
});
if (history.state?.enlarged) history.back(); // reloaded with the dialog open
dialog.addEventListener("keydown", (event) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!offset || event.altKey || event.metaKey || event.shiftKey) return; // Alt+Left is Back, and Shift extends a selection
  showAdjacentFigure(offset);
  queryOne("dialog [autofocus]").focus(); // the image that had the focus may be gone
});
slider?.addEventListener("input", updatePage);
slider?.form.addEventListener("reset", () => setTimeout(updatePage));
updatePage();
