"""Tasks: dialogues with a goal, private information and a verifiable outcome."""
