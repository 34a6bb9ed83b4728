// The side panels: the item list on the left, and the selected item's details and similar cases on the right.

import { getJson } from "./api.js";
import { createElement, createOrientationLabels, formatCount, getElement } from "./dom.js";
import { getItemState } from "./rendering.js";

const GROUP_HEADINGS = { finding: "Findings", candidate: "Candidates below the threshold", mark: "Your annotations" };
const ROLE_LABELS = { lesion: "Accepted", rejected: "Rejected", ignore: "Unsure" };

const formatItemTitle = (item) => [item.name || "lesion", item.side].filter(Boolean).join(", ");

export function renderItemList(study, items, selectedItem, onSelect) {
  const createRow = (item) =>
    createElement(
      "button",
      { className: `item ${getItemState(item)}`, ariaCurrent: item === selectedItem, onclick: () => onSelect(item.id) },
      createElement("span", { className: "rank" }, item.label),
      createElement("span", { className: "name" }, formatItemTitle(item)),
      createElement("span", { className: "size" }, `${item.diameter.toFixed(1)} ${study.unit}`),
      createElement("span", { className: "muted" }, item.where.at(-1) ?? ""),
      createElement("span", { className: "state" }, ROLE_LABELS[item.role] ?? ""),
    );
  const rows = items.map(createRow);
  const groups = Object.entries(GROUP_HEADINGS).flatMap(([kind, heading]) => {
    const groupRows = rows.filter((_, index) => items[index].kind === kind);
    if (groupRows.length) return [createElement("h3", {}, heading), ...groupRows];
    return kind === "finding" ? [createElement("p", { className: "muted" }, "No findings.")] : [];
  });
  const hadFocus = getElement("items").contains(document.activeElement);
  getElement("items").replaceChildren(...groups);
  const selectedRow = rows[items.indexOf(selectedItem)];
  selectedRow?.scrollIntoView({ block: "nearest" });
  if (hadFocus) selectedRow?.focus();
}

export function renderReading(study, reading) {
  const undecidedCount = reading.items.filter((item) => item.kind === "finding" && !item.role).length;
  const exception = undecidedCount ? `, other than ${formatCount(undecidedCount, "undecided finding")}` : "";
  getElement("full").checked = reading.full;
  getElement("full-note").textContent = reading.full
    ? `All unannotated tissue is labeled normal${exception}.`
    : "Until then, only your decisions become labels.";
  getElement("conflict").hidden = !reading.held;
  getElement("replace").checked = reading.replace;
  getElement("patient").placeholder = study.has_patient ? "As in the DICOM header" : "Needed for a withdrawal";
  setInputValue("patient", reading.patient);
  getElement("summary").textContent = `Result: ${reading.summary}`;
  getElement("names").replaceChildren(...reading.names.map((value) => createElement("option", { value })));
  getElement("undo").disabled = !reading.can_undo;
  getElement("redo").disabled = !reading.can_redo;
}

export function renderItemDetail(study, item) {
  getElement("detail").hidden = !item;
  getElement("no-selection").hidden = Boolean(item);
  if (!item) return;
  getElement("title").textContent = formatItemTitle(item);
  getElement("attributes").textContent = [...item.where, ...item.evidence].join(" · ");
  for (const button of getElement("role-buttons").children) button.ariaPressed = button.dataset.role === item.role;
  getElement("unit").textContent = study.unit;
  setInputValue("name", item.name);
  setInputValue("diameter", item.diameter);
  getElement("clear").textContent = item.kind === "mark" ? "Remove this annotation" : "Clear the decision";
  getElement("clear").disabled = !item.role;
}

/** Set the value of input `id`, unless it has the focus. */
function setInputValue(id, value) {
  if (document.activeElement !== getElement(id)) getElement(id).value = value;
}

let measurementsKey;

/** Fetch and show an item's measurements. `onOverlay` receives null at once, and then its outlines and long axis. */
export async function renderMeasurements(studyIndex, item, onOverlay) {
  const key = item && [studyIndex, item.id, item.slice, item.x, item.y, item.diameter].join();
  if (key === measurementsKey) return;
  measurementsKey = key;
  getElement("measurements").replaceChildren();
  onOverlay(null);
  if (!item) return;
  const view = await getJson(`studies/${studyIndex}/measurements/${item.id}`).catch((error) => ({ error }));
  if (key !== measurementsKey) return;
  const lines = view.error ? [view.error.message] : view.measurements;
  getElement("measurements").replaceChildren(...lines.map((line) => createElement("li", {}, line)));
  if (!view.error) onOverlay(view);
}

let similarPath;
let latestRequestId = 0;

export async function renderSimilarCases(studyIndex, item) {
  const path = item && item.kind !== "mark" ? `studies/${studyIndex}/similar/${item.id}` : null;
  if (path === similarPath) return;
  similarPath = path;
  const requestId = ++latestRequestId;
  getElement("similar").replaceChildren();
  while (path && requestId === latestRequestId) {
    const { groups = {}, note, pending } = await getJson(path).catch((error) => ({ note: error.message }));
    if (requestId !== latestRequestId) return;
    const sections = Object.entries(groups).flatMap(([heading, neighbors]) => [
      createElement("h3", {}, heading),
      createElement("div", { className: "neighbors" }, ...neighbors.map(createNeighborFigure)),
    ]);
    getElement("similar").replaceChildren(...sections, createElement("p", { className: "muted" }, note));
    if (!pending) return;
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
}

function createNeighborFigure({ caption, case: caseName, picture: thumbnail }) {
  const figure = createElement(
    "figure",
    {},
    createElement("figcaption", {}, caption, createElement("span", { className: "case" }, caseName)),
  );
  if (thumbnail) {
    const marker = createElement("div", { className: "marker", hidden: !thumbnail.ring });
    const altText = `${thumbnail.name}, ${thumbnail.span} wide`;
    marker.style.width = `${100 * thumbnail.ring + 8}%`;
    const image = createElement("img", { src: thumbnail.uri, alt: altText, title: altText });
    figure.prepend(
      createElement("div", { className: "view" }, image, marker, ...createOrientationLabels(thumbnail.edges)),
    );
  }
  return figure;
}
