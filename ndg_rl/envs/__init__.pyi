# The package's exports. `lazy_loader` reads this file at run time.
from .adapters.aec import aec_env as aec_env
from .adapters.candidate_actions import CandidateActions as CandidateActions
from .adapters.text_actions import TextActions as TextActions
from .adapters.text_env import TextEnv as TextEnv
from .adapters.torchrl_env import TorchRLEnv as TorchRLEnv
from .simulator import Simulator as Simulator
from .single import DialogEnv as DialogEnv
from .transcripts import simulate as simulate
from .vector import DialogVectorEnv as DialogVectorEnv
