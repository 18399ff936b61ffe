// A session is one judge's progress. Each session has a separate storage key, so judges cannot overwrite each other.
// Its stored fields: `sitting` is the session ID, `place` the current pair index, `reached` the highest index visited,
// `saved` the verdicts at the last download, and `began` and `changed` are timestamps.
const storagePrefix = `ndg_rl judge ${study}`;
const sessions = new Map();
let isStorageUnavailable = false;

function createSession(pairCount) {
  const id = [...crypto.getRandomValues(new Uint32Array(2))].map((value) => value.toString(36)).join("");
  return { study, sitting: id, began: Date.now(), place: 0, reached: 0, verdicts: Array(pairCount).fill(null), saved: [] };
}

// Browsers do not guarantee `localStorage` for file: URLs, so `history.state` holds a second copy.
function loadSessions() {
  const copies = [history.state].flat();
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(storagePrefix));
    copies.push(...keys.map((key) => JSON.parse(localStorage.getItem(key))));
  } catch {
    isStorageUnavailable = true;
  }
  for (const copy of copies.filter((session) => session?.study === study)) {
    if (copy.changed < sessions.get(copy.sitting)?.changed) continue;
    sessions.set(copy.sitting, { began: copy.changed, reached: copy.place, saved: [], ...copy });
  }
}

function storeSession(session) {
  session.changed = Date.now();
  sessions.set(session.sitting, session);
  try {
    history.replaceState([...sessions.values()], "");
    localStorage.setItem(`${storagePrefix} ${session.sitting}`, JSON.stringify(session));
  } catch {
    isStorageUnavailable = true;
  }
}

const countVerdicts = (session) => session.verdicts.filter(Boolean).length;
const countUnsavedVerdicts = (session) =>
  session.verdicts.filter((verdict, index) => verdict && verdict !== session.saved[index]).length;
const getSkippedIndices = (session) =>
  [...session.verdicts.keys()].filter((index) => index < session.reached && !session.verdicts[index]);
const getStartedSessions = () => [...sessions.values()].filter(countVerdicts).sort((a, b) => a.began - b.began);
