"""A task's scripted partner, as a `ReplyGenerator`."""

from ndg_rl.decoding.protocol import DialogueBatch, ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.errors import InputError
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys
from ndg_rl.tasks.runner import TaskRunner


class ScriptedPartner(ReplyGenerator):
    """Generates each utterance with the task's script `name`, which reads the scenario and may replace the state."""

    definition = None

    def __init__(self, task_runner: TaskRunner, name: str, role: str) -> None:
        if name not in task_runner.agent_scripts:
            other_names = f" Its partners are {', '.join(task_runner.scripts)}." * bool(task_runner.scripts)
            raise InputError(
                f"The {role} is '{name}', but the task '{task_runner.name}' has no scripted partner "
                f"that `answer` defines.{other_names}"
            )
        self.task_runner, self.name, self.label = task_runner, name, f"The {role} '{name}'"

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        if isinstance(script := self.task_runner.agent_scripts[self.name], ReplyGenerator):
            return script.generate_turns(dialogues, keys, model)
        texts, states = self.task_runner.run_script(
            self.name,
            dialogues.scenarios,
            dialogues.histories,
            dialogues.sides.tolist(),
            dialogues.states,
            keys,
        )
        return Utterances.from_texts(model, texts)._replace(states=states)
