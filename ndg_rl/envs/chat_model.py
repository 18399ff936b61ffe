"""The public import path of the chat models that serve as a partner or an agent."""

from ndg_rl.decoding.chat_model import ChatModel, trim_reply
from ndg_rl.decoding.endpoint_model import EndpointModel

__all__ = ["ChatModel", "EndpointModel", "trim_reply"]
