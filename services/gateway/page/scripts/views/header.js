// The choice of model, and the server's state.

import { byId, fill, make, setText } from "../dom.js";
import { sentence } from "../failures.js";
import { server } from "../server.js";

const PLACES = { split: "through the cloud", premises: "on the premises" };

export function header(library) {
  const choice = byId("model");
  choice.onchange = () => library.current.chooseModel(choice.value);

  return function show() {
    const { model, modelName } = library.current;
    const labels = new Map(server.models.map((one) => [one.name, `${shortName(one.name)}, ${PLACES[one.runs_on]}`]));
    if (modelName && !model) labels.set(modelName, `${shortName(modelName)}, not available`);
    fill(choice, [...labels].flat(), () => [...labels].map(([value, label]) => make("option", { value }, label)));
    choice.hidden = !server.status || !labels.size;
    if (choice.value !== modelName) choice.value = modelName;

    const problem = problemOf(model);
    const state = byId("state");
    state.classList.toggle("fault", Boolean(problem));
    state.classList.toggle("ready", Boolean(model) && !problem);
    setText(state, problem ?? (model ? "Ready" : "Connecting"));
  };
}

function shortName(name) {
  return name.split("/").findLast(Boolean);
}

function problemOf(model) {
  if (server.wantsKey) return "Needs a key";
  if (server.failure) return server.failure.message;
  if (!server.status) return null;
  if (!server.models.length) return "This key may use no chat model.";
  if (!model) return "Choose another model.";
  return model.problem ? sentence(model.problem) : null;
}
