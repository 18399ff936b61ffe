"""The descriptions and directions of the report's rows and columns."""

import inspect
from collections.abc import Iterator

from ndg_rl.evaluation.comparison.results import HUMAN_AGENT, REFERENCE_AGENT
from ndg_rl.evaluation.metrics.definitions import Metric
from ndg_rl.rewards.contract import CompositeReward, Reward, Scorer, Sum, TurnReward
from ndg_rl.rewards.learned import LearnedReward
from ndg_rl.rewards.registry import BUILT_IN_REWARDS

COMPONENT_PREFIX = "rewards/"
"""The prefix of a reward component's key, in a log and in the report's comparison."""

DIRECTION_LABELS = {1: "higher is better", -1: "lower is better", 0: "no preferred direction"}

BASELINE_DESCRIPTIONS = {
    REFERENCE_AGENT: "The supervised model, before reinforcement learning, with greedy decoding.",
    "supervised sampling": "The supervised model, sampling each token from its distribution.",
    "MMI-antiLM": "The supervised model, with a penalty on a reply's unconditional probability.",
    "MMI-bidi": "The supervised model, with replies reranked by the probability of the message given the reply.",
    HUMAN_AGENT: "The human replies in the data.",
}

REWARD_DESCRIPTIONS = {
    "default": "Ease of answering × information flow × coherence.",
    "ease_of_answering": "How unlikely a dull answer to the reply is. 0 if the reply is dull.",
    "information_flow": "The novelty of the reply, penalized for repetition within it.",
    "coherence": "How sensible, relevant and specific to the message the reward model rates the reply.",
    "li2016": "The weighted sum of the three rewards of Li et al. 2016.",
    "li2016_ease_of_answering": "The negative log-likelihood of dull answers to the reply.",
    "li2016_information_flow": "The dissimilarity of the reply to the speaker's previous turn.",
    "li2016_coherence": "The log-likelihood of the reply given the history, plus that of the message given the reply.",
    "lm_default": "The default reward without the LSTM's prediction of a dull answer.",
    "lm_ease_of_answering": "The brevity of the reply, which is 0.5 at 40 words. 0 if the reply is dull.",
    "mmi_coherence": "The likelihood of the reply and its mutual information with the message, under the LSTM.",
    "sense": "The reward model's probability that the reply is sensible.",
    "mmi": "The forward and backward likelihood of the reply and the message, scaled to between 0 and 1.",
    "informativeness": "The rarity of the reply's tokens.",
    "turns_before_dull": "The number of turns before a dull turn, in a rollout of the supervised model.",
    "outcome": "The task's terminal reward on the turn that ends a dialogue, and 0 on other turns.",
    "step_reward": "The task's reward for a turn and for the tool calls before it.",
    "alive": "1 for a reply that is neither dull nor a repetition, and otherwise 0.",
    "question": "1 for a question, and otherwise 0.",
    "repetition": "How much the reply repeats itself or an earlier turn.",
}


def describe_component(name: str) -> Metric:
    """Return the definition of the component `name`, for a reward that was not loaded."""
    if name in REWARD_DESCRIPTIONS:
        return Metric(name, ".3f", REWARD_DESCRIPTIONS[name], -1 if name == "repetition" else 1)
    return Metric(name, ".3f", "A user-defined reward. Pass it with --reward to show its description.")


def describe_components(reward: Reward) -> dict[str, Metric]:
    """Return the definition of each component of `reward`. A negative weight gives a direction of −1."""
    signs, definitions = list(_iterate_signs(reward, 1)), {}
    for name, component in Scorer(reward).components.items():
        directions = {sign for node, sign in signs if node is component}
        direction = directions.pop() if len(directions) == 1 else 0
        definitions[name] = Metric(name, ".3f", _get_description(component), direction)
    return definitions


def _iterate_signs(component: Reward, sign: int) -> Iterator[tuple[Reward, int]]:
    """Yield `component` and its descendants, each with `sign` times the sign of its accumulated weight."""
    yield component, sign
    if isinstance(component, CompositeReward):
        weights = component.weights if isinstance(component, Sum) else [1.0] * len(component.children)
        for child, weight in zip(component.children, weights, strict=True):
            yield from _iterate_signs(child, sign * ((weight > 0) - (weight < 0)))


def _get_description(component: Reward) -> str:
    if component is BUILT_IN_REWARDS.get(component.label) and component.label in REWARD_DESCRIPTIONS:
        return REWARD_DESCRIPTIONS[component.label]
    if isinstance(component, LearnedReward):
        return "The score of a reward model that was fitted to raters' preferences."
    source = component.function if isinstance(component, TurnReward) else type(component)
    docstring = source.__doc__ if inspect.isroutine(source) or inspect.isclass(source) else None
    first_line = (docstring or "").strip().partition("\n")[0]
    return first_line or "A user-defined reward without a docstring."
