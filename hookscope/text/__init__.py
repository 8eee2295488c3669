"""From files and prompts to rows of token ids."""
