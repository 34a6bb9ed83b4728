// The staging dialog: stage a bank version from the decisions, compare it with the current one, and promote it.

import { createElement, formatCount, getElement } from "./dom.js";

let renderedTablesJson;

export function renderStagingDialog({ studies, teaching: staging, cases_file: casesFile }) {
  const { state, version, outdated } = staging;
  const countRole = (role) => studies.reduce((sum, study) => sum + (study.roles?.[role] ?? 0), 0);
  const fullyReadCount = studies.filter((study) => study.full).length;
  const canPromote = state === "done" && version && !outdated;
  getElement("decision-summary").textContent =
    `You have accepted ${formatCount(countRole("lesion"), "lesion")}, rejected ${
      formatCount(countRole("rejected"), "false positive")
    }, ` +
    `and read ${fullyReadCount} of ${studies.length} ${studies.length === 1 ? "study" : "studies"} in full. ` +
    "A staged version is not served until it is promoted.";
  const outdatedNotice = outdated && state === "done"
    ? "\nThe decisions have changed since staging. Stage them again."
    : "";
  Object.assign(getElement("staging-state"), { textContent: staging.message + outdatedNotice, className: state });
  getElement("staging-progress").hidden = state !== "running";
  getElement("cases-file").textContent = casesFile;
  Object.assign(getElement("stage"), { disabled: state === "running", className: canPromote ? "" : "primary" });
  Object.assign(getElement("promote"), {
    hidden: !canPromote,
    textContent: `Promote version ${version}`,
    value: version,
  });
  getElement("open-staging").textContent = state === "running"
    ? "Staging…"
    : canPromote
    ? `Version ${version} is staged…`
    : "Update the bank…";

  const tablesJson = JSON.stringify([staging.tables, staging.notes]);
  if (tablesJson === renderedTablesJson) return; // re-rendering would clear a text selection
  renderedTablesJson = tablesJson;
  getElement("comparison").replaceChildren(...staging.tables.map(createTable));
  getElement("notes").replaceChildren(...staging.notes.map((note) => createElement("li", {}, note)));
}

function createTable([headings, rows, title]) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  return createElement(
    "table",
    {},
    createElement("caption", {}, title),
    createRow("th", headings),
    ...rows.map((cells) => createRow("td", cells)),
  );
}
