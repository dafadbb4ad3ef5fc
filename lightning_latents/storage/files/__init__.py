"""Files and folders as the formats see them, wherever they lie."""
