const pairs = [...document.querySelectorAll(".pair")];
const choices = ["left", "tie", "right"];
const keyBindings = { 1: "left", 2: "tie", 3: "right", ArrowLeft: "back", ArrowRight: "next" };
// A pair cannot be read in less time, so earlier input was intended for the previous pair.
const INPUT_LOCK_MS = 400;
const getElement = (id) => document.getElementById(id);
// The current session, or null while the session picker is open. The index `pairs.length` is the closing message.
let state = null;
let isInputLocked = false;
// The index of the pair whose side B has been scrolled to its end.
let seenIndex = null;

const getFileName = (session) => `verdicts-${session.sitting}.json`;

// If B is laid out below A, a new verdict is blocked until the end of B has been scrolled above the controls.
function isSideUnseen() {
  const pair = pairs[state?.place];
  if (!pair || state.verdicts[state.place] || seenIndex === state.place) return false;
  const [boundsA, boundsB] = [...pair.children].map((card) => card.getBoundingClientRect());
  if (boundsB.top === boundsA.top) return false;
  if (boundsB.bottom <= document.querySelector("footer").getBoundingClientRect().top + 1) seenIndex = state.place;
  return seenIndex !== state.place;
}

function renderPage() {
  const session = state ?? createSession(pairs.length);
  const hasCurrentPair = Boolean(state) && state.place < pairs.length;
  const skippedIndices = getSkippedIndices(session);
  pairs.forEach((pair, index) => (pair.hidden = index !== state?.place));
  getElement("session-picker").hidden = Boolean(state);
  getElement("finished").hidden = !state || hasCurrentPair;
  getElement("storage-warning").hidden = !isStorageUnavailable;
  getElement("skipped-pairs").hidden = !skippedIndices.length;
  getElement("skipped-pairs").firstChild.textContent =
    `Skipped pairs: ${skippedIndices.map((index) => index + 1).join(", ")}.`;
  getElement("position").textContent = hasCurrentPair ? `Pair ${state.place + 1} of ${pairs.length}` : "";
  getElement("file-name").textContent = getFileName(session);
  // The status may wrap, which moves the top of the controls.
  renderProgress(session, skippedIndices);
  const isUnseen = isSideUnseen();
  getElement("more").hidden = !isUnseen;
  for (const choice of choices) {
    getElement(choice).ariaPressed = session.verdicts[session.place] === choice;
    getElement(choice).disabled = !hasCurrentPair || isInputLocked || isUnseen;
  }
  getElement("back").disabled = session.place === 0 || isInputLocked;
  getElement("next").disabled = !hasCurrentPair || isInputLocked;
  getElement("next").textContent = session.verdicts[session.place] ? "Next →" : "Skip →";
  getElement("change").disabled = !state || !getStartedSessions().length;
  getElement("save").disabled = !countVerdicts(session);
}

function renderProgress(session, skippedIndices) {
  const unsavedCount = countUnsavedVerdicts(session);
  getElement("judged").textContent = state ? `${countVerdicts(session)} of ${pairs.length} judged` : "";
  getElement("skipped").textContent = skippedIndices.length ? `${skippedIndices.length} skipped` : "";
  // A page cannot detect whether the browser allowed a download, so the status only gives the file name.
  const downloadHint = countVerdicts(session) ? `look for ${getFileName(session)}` : "";
  getElement("unsaved").textContent = unsavedCount ? `${unsavedCount} unsaved` : downloadHint;
  getElement("skipped").className = "pending";
  getElement("unsaved").className = getElement("save").className = unsavedCount ? "pending" : "";
  [...getElement("marks").children].forEach((mark, index) => {
    mark.className = session.verdicts[index] ? "judged" : skippedIndices.includes(index) ? "skipped" : "";
  });
}

function setPairIndex(index) {
  state.place = index;
  state.reached = Math.max(state.reached, index);
  storeSession(state);
  seenIndex = null;
  scrollTo(0, 0);
  renderPage();
}

// The focus moves off the button. Otherwise Space and Enter would activate it again for the new pair.
function showPair(index) {
  isInputLocked = true;
  getElement("stage").focus({ preventScroll: true });
  setPairIndex(index);
  setTimeout(() => {
    isInputLocked = false;
    renderPage();
  }, INPUT_LOCK_MS);
}

function recordVerdict(choice) {
  state.verdicts[state.place] = choice;
  const nextIndex = state.verdicts.indexOf(null, state.place);
  showPair(nextIndex < 0 ? pairs.length : nextIndex);
}

function downloadVerdicts() {
  const record = { ...header, sitting: state.sitting, saved: Date.now(), verdicts: state.verdicts };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(record) + "\n"], { type: "application/json" }));
  link.download = getFileName(state);
  link.click();
  state.saved = [...state.verdicts];
  storeSession(state);
  renderPage();
}

function selectSession(session) {
  state = session;
  showPair(state.place);
}

function showSessionPicker() {
  state = null;
  const buttons = getStartedSessions().map((session, index) => {
    const button = document.createElement("button");
    const startTime = new Date(session.began).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    button.textContent = `I am judge ${index + 1}, who began on ${startTime}: ${countVerdicts(session)} judged`;
    if (countUnsavedVerdicts(session)) button.textContent += `, ${countUnsavedVerdicts(session)} unsaved`;
    button.onclick = () => selectSession(session);
    return button;
  });
  getElement("sessions").replaceChildren(...buttons);
  renderPage();
}

// Reloading prevents a tab from overwriting another tab's newer verdicts with stale ones.
function syncSessions() {
  loadSessions();
  if (!state) return showSessionPicker();
  state = sessions.get(state.sitting) ?? state;
  renderPage();
}

function initializePage() {
  for (const choice of choices) getElement(choice).onclick = () => recordVerdict(choice);
  getElement("back").onclick = () => showPair(state.place - 1);
  getElement("next").onclick = () => showPair(state.place + 1);
  getElement("revisit").onclick = () => showPair(getSkippedIndices(state)[0]);
  getElement("new").onclick = () => selectSession(createSession(pairs.length));
  getElement("change").onclick = showSessionPicker;
  getElement("save").onclick = downloadVerdicts;
  getElement("more").onclick = () => scrollBy(0, 0.8 * document.querySelector("footer").getBoundingClientRect().top);
  window.onscroll = window.onresize = renderPage;
  // Ignore the second click of a double click, even after `INPUT_LOCK_MS`.
  document.addEventListener("click", (event) => event.detail > 1 && event.target.id !== "more" && event.stopPropagation(), true);
  // Prevent a click from focusing a button.
  document.querySelector("footer").onmousedown = (event) => event.preventDefault();
  document.onkeydown = (event) => {
    if (!(event.repeat || event.ctrlKey || event.metaKey || event.altKey)) getElement(keyBindings[event.key])?.click();
  };
  window.onbeforeunload = (event) => {
    if (isStorageUnavailable && getStartedSessions().length) event.preventDefault();
  };
  window.onstorage = syncSessions;
  loadSessions();
  state = getStartedSessions().length ? null : createSession(pairs.length);
  syncSessions();
}

// In Chromium, a file: page that reads `localStorage` while loading sometimes gets an empty, non-persistent store.
window.onload = () => setTimeout(initializePage, 250);
