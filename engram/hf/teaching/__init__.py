"""What a subject knows is a vector for each of a few blocks, added to the stream at its spellings' last token."""

from engram.hf.teaching.calls import forget, taught, teach

__all__ = ["forget", "taught", "teach"]
