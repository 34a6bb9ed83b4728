// Page state, and the event handlers of the controls and keys.

import { getJson, postJson } from "./api.js";
import { DisplaySettings } from "./display.js";
import { clamp, createElement, formatCount, getElement, showAlert } from "./dom.js";
import { renderItemDetail, renderItemList, renderMeasurements, renderReading, renderSimilarCases } from "./panels.js";
import { MultiplanarView } from "./planes.js";
import { StackView } from "./stack.js";
import { renderStagingDialog } from "./staging.js";

const POLL_INTERVAL_MS = 1000; // for scan progress, staging status and edits from other tabs

const display = new DisplaySettings();
const multiplanarViews = [new MultiplanarView(display), new MultiplanarView(display, true)];
const stack = new StackView(
  display,
  (id) => selectItem(id, false),
  (point) => submitEdit(() => ({ action: "add", ...point })),
);

let studyIndex = Math.max(parseInt(location.hash.slice(1)) || 1, 1) - 1; // of the requested study
let activeView = null; // once loaded: { studyIndex, study, reading, selectedId }; `reading` is null until it is scanned
let requestQueue = Promise.resolve();

/** Serialize requests that read or change the reading, so that each sees the result of the previous one. */
const enqueue = (task) => (requestQueue = requestQueue.then(task).catch((error) => showAlert(error.message)));
const getSelectedItem = (view) => view.reading.items.find((item) => item.id === view.selectedId);

/** Find `item` in a newer `reading`. Annotations are matched by position, since their ids can shift. */
function findSameItem(item, reading) {
  const hasSamePosition = (other) => other.slice === item.slice && other.x === item.x && other.y === item.y;
  return item && reading.items.find(item.kind === "mark" ? hasSamePosition : (other) => other.id === item.id);
}

function renderStudy() {
  const { study, reading } = activeView;
  const selectedItem = getSelectedItem(activeView);
  renderItemList(study, reading.items, selectedItem, selectItem);
  renderReading(study, reading);
  renderItemDetail(study, selectedItem);
  renderSimilarCases(activeView.studyIndex, selectedItem);
  stack.showItems(reading.items, selectedItem);
  renderMeasurements(activeView.studyIndex, selectedItem, (overlay) => stack.showOverlay(overlay));
  for (const planes of multiplanarViews) planes.showItem(activeView.studyIndex, study, selectedItem);
}

function selectItem(id, shouldReveal = true) {
  activeView.selectedId = id;
  renderStudy();
  if (shouldReveal && id) stack.revealItem(getSelectedItem(activeView));
}

function selectAdjacentItem(offset) {
  const items = activeView.reading?.items ?? [];
  if (items.length) {
    selectItem(items[clamp(items.indexOf(getSelectedItem(activeView)) + offset, 0, items.length - 1)].id);
  }
}

function applyReading(view, reading) {
  Object.assign(view, { reading, selectedId: findSameItem(getSelectedItem(view), reading)?.id });
}

/** Queue an edit. `buildEdit` is called on dequeuing, with the item that was selected at the time of this call. */
function submitEdit(buildEdit) {
  const view = activeView;
  if (!view.reading) return showAlert("Decisions can be made once this study's scan has ended.");
  const targetItem = getSelectedItem(view);
  getElement("saved").textContent = "Saving…";
  enqueue(async () => {
    const change = buildEdit(findSameItem(targetItem, view.reading));
    const path = `studies/${view.studyIndex}`;
    try {
      if (change) {
        applyReading(view, await postJson(`${path}/edits`, { revision: view.reading.revision, edit: change }));
      }
      const annotationItems = view.reading.items.filter((item) => item.mark !== null);
      if (change?.action === "add") {
        view.selectedId = annotationItems.find((item) => item.mark === annotationItems.length - 1).id;
      }
      getElement("saved").textContent = "Saved";
    } catch (error) {
      getElement("saved").textContent = "Not saved";
      showAlert(error.message);
      applyReading(view, await getJson(`${path}/reading`));
    } finally {
      if (view === activeView) renderStudy();
    }
  });
}

const updateSelectedItem = (changes) => submitEdit((item) => item && { action: "judge", item: item.id, ...changes });
const clearDecision = () => submitEdit((item) => item && { action: "clear", item: item.id });
const updateStudy = (changes) => submitEdit(() => ({ action: "describe", ...changes }));
const stepHistory = (action) => submitEdit(() => ({ action }));

function resizeSelectedItem(direction) {
  const increment = activeView.study.unit === "mm" ? 0.5 : 2;
  submitEdit((item) =>
    item &&
    {
      action: "judge",
      item: item.id,
      diameter: Math.max(Math.round(item.diameter / increment) + direction, 1) * increment,
    }
  );
}

function switchStudy(requestedIndex) {
  requestedIndex = clamp(requestedIndex, 0, getElement("studies").length - 1);
  if (requestedIndex === studyIndex) return;
  studyIndex = requestedIndex;
  history.replaceState(null, "", `#${studyIndex + 1}`);
  showPlaceholder("Loading…");
  enqueue(refreshSession);
}

function showPlaceholder(message, failed = false) {
  activeView = null;
  Object.assign(getElement("placeholder"), { hidden: false, textContent: message, className: failed ? "failed" : "" });
  getElement("workspace").hidden =
    getElement("undo").disabled =
    getElement("redo").disabled =
    getElement("export").disabled =
      true;
  getElement("saved").textContent = "";
}

/** Show a study's images, which don't wait for its scan. */
async function loadStudy(requestedIndex) {
  const study = await getJson(`studies/${requestedIndex}`);
  if (requestedIndex !== studyIndex) return;
  activeView = { studyIndex, study, reading: null };
  getElement("placeholder").hidden = true;
  getElement("workspace").hidden = false;
  setScanning(true);
  stack.openStudy(studyIndex, study);
  stack.showItems([], null);
  for (const planes of multiplanarViews) planes.showItem(studyIndex, study, null);
  renderMeasurements(studyIndex, null, () => {});
  display.loadPresets(study.windows);
  stack.goToSlice(stack.index);
  activeView.initialSliceIndex = stack.index;
}

/** Show the scan's findings. The stack goes to the first undecided one, unless the reader has scrolled meanwhile. */
async function loadReading(view) {
  const reading = await getJson(`studies/${view.studyIndex}/reading`);
  if (view !== activeView) return;
  view.reading = reading;
  setScanning(false);
  const initialItem = reading.items.find((item) => item.kind === "finding" && !item.role) ?? reading.items[0];
  selectItem(initialItem?.id, stack.index === view.initialSliceIndex);
}

function setScanning(isScanning) {
  getElement("workspace").classList.toggle("scanning", isScanning);
  getElement("export").disabled = getElement("annotating").disabled = isScanning;
}

function renderStudySelector(studies) {
  const selector = getElement("studies");
  if (!selector.length) selector.append(...studies.map(() => createElement("option")));
  studies.forEach((study, index) => {
    const decisionCount = Object.values(study.roles ?? {}).reduce((sum, count) => sum + count, 0);
    const progress = study.state !== "ready"
      ? study.state
      : study.full
      ? "fully read"
      : decisionCount
      ? formatCount(decisionCount, "decision")
      : "";
    const name = study.name.length > 40 ? `…${study.name.slice(-39)}` : study.name;
    const label = `${index + 1} of ${studies.length}: ${name}${progress && ` (${progress})`}`;
    if (selector[index].textContent !== label) {
      Object.assign(selector[index], { textContent: label, title: study.name });
    }
  });
  if (document.activeElement !== selector) selector.selectedIndex = studyIndex;
  getElement("previous-study").disabled = studyIndex === 0;
  getElement("next-study").disabled = studyIndex === studies.length - 1;
}

async function refreshSession() {
  const session = await getJson(`session?watching=${studyIndex}`);
  studyIndex = Math.min(studyIndex, session.studies.length - 1);
  const requestedIndex = studyIndex;
  const { state, message, revision } = session.studies[requestedIndex];
  renderStudySelector(session.studies);
  renderStagingDialog(session);
  getElement("export").hidden = !session.can_export;
  if (state === "failed") return showPlaceholder(message, true);
  getElement("scan-progress").textContent = state === "ready" ? "" : message || "Queued for scanning";
  if (!activeView) await loadStudy(requestedIndex);
  const view = activeView;
  if (!view || state !== "ready") return;
  if (!view.reading) return loadReading(view);
  if (revision > view.reading.revision) {
    applyReading(view, await getJson(`studies/${view.studyIndex}/reading`));
    if (view === activeView) renderStudy();
  }
}

/** Bind a slow action to `button`. It runs after the queued edits. */
function bindAsyncAction(button, task) {
  button.onclick = async () => {
    button.disabled = true;
    await requestQueue;
    await task().catch((error) => showAlert(error.message));
    button.disabled = false;
    enqueue(refreshSession);
  };
}

/** Call `save` when input `id` changes. Enter and Escape release the focus, which enables the shortcuts again. */
function bindInput(id, save) {
  getElement(id).onchange = ({ target }) => save(target);
  getElement(id).onkeydown = (event) => {
    if (event.key === "Escape") event.target.value = event.target.dataset.initialValue;
    if (event.key === "Enter" || event.key === "Escape") event.target.blur();
  };
  getElement(id).onfocus = ({ target }) => (target.dataset.initialValue = target.value);
}

for (const button of getElement("role-buttons").children) {
  button.onclick = () => updateSelectedItem({ role: button.dataset.role });
}
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
bindInput("name", ({ value }) => updateSelectedItem({ name: value }));
bindInput("diameter", ({ valueAsNumber }) => updateSelectedItem({ diameter: valueAsNumber || 0 }));
bindInput("patient", ({ value }) => updateStudy({ patient: value }));
getElement("full").onchange = ({ target }) => updateStudy({ full: target.checked });
getElement("replace").onchange = ({ target }) => updateStudy({ replace: target.checked });
getElement("clear").onclick = clearDecision;
getElement("undo").onclick = () => stepHistory("undo");
getElement("redo").onclick = () => stepHistory("redo");
getElement("studies").onchange = ({ target }) => (switchStudy(target.selectedIndex), target.blur());
getElement("previous-study").onclick = () => switchStudy(studyIndex - 1);
getElement("next-study").onclick = () => switchStudy(studyIndex + 1);
getElement("show-help").onclick = () => getElement("help").showModal();
getElement("open-staging").onclick = () => enqueue(refreshSession).then(() => getElement("staging").showModal());
bindAsyncAction(getElement("stage"), () => postJson("stage"));
bindAsyncAction(getElement("promote"), () => postJson("promote", { version: Number(getElement("promote").value) }));
bindAsyncAction(
  getElement("export"),
  async () => showAlert((await postJson(`studies/${studyIndex}/export`)).message, true),
);

const PAGE_KEYS = {
  n: () => switchStudy(studyIndex + 1),
  p: () => switchStudy(studyIndex - 1),
  "?": () => getElement("help").showModal(),
};
const VIEW_KEYS = {
  arrowup: () => stack.goToSlice(stack.index + 1),
  arrowdown: () => stack.goToSlice(stack.index - 1),
  pageup: () => stack.goToSlice(stack.index + 10),
  pagedown: () => stack.goToSlice(stack.index - 10),
  home: () => stack.goToSlice(Infinity),
  end: () => stack.goToSlice(0),
  arrowleft: () => selectAdjacentItem(-1),
  arrowright: () => selectAdjacentItem(1),
  "shift+arrowleft": () => display.adjustWindow(-0.1, 0),
  "shift+arrowright": () => display.adjustWindow(0.1, 0),
  "shift+arrowup": () => display.adjustWindow(0, 0.05),
  "shift+arrowdown": () => display.adjustWindow(0, -0.05),
  w: () => display.selectNextPreset(),
  h: () => display.toggleMarkers(),
  "+": () => stack.zoomBy(1.25),
  "=": () => stack.zoomBy(1.25),
  "-": () => stack.zoomBy(0.8),
  0: () => stack.fitToScreen(),
  m: () => stack.setAnnotating(),
  escape: () => stack.setAnnotating(false),
  a: () => updateSelectedItem({ role: "lesion" }),
  r: () => updateSelectedItem({ role: "rejected" }),
  u: () => updateSelectedItem({ role: "ignore" }),
  "[": () => resizeSelectedItem(-1),
  "]": () => resizeSelectedItem(1),
  delete: clearDecision,
  backspace: clearDecision,
  "ctrl+z": () => stepHistory("undo"),
  "ctrl+shift+z": () => stepHistory("redo"),
  "ctrl+y": () => stepHistory("redo"),
};

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("select, input:not([type=checkbox], [type=range])");
  const altGraph = event.getModifierState("AltGraph"); // AltGr types brackets on many keyboard layouts
  if (isTyping || document.querySelector("dialog[open]") || (event.altKey && !altGraph && !"[]".includes(event.key))) {
    return;
  }
  const key = event.key.toLowerCase();
  const control = (event.ctrlKey || event.metaKey) && !altGraph ? "ctrl+" : "";
  const keys = { ...PAGE_KEYS, ...(activeView && VIEW_KEYS) };
  const action = (event.shiftKey && keys[`${control}shift+${key}`]) || keys[control + key];
  if (!action) return;
  event.preventDefault();
  action();
});

for (;;) {
  await enqueue(refreshSession);
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
