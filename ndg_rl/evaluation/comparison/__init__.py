"""The inputs of a comparison between agents, its result, and its exported files."""
