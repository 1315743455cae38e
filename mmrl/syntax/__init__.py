"""How the text of a model spells thoughts, tool calls, actions on a screen, and boxes and points."""
