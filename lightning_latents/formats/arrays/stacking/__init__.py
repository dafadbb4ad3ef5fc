"""The stacked layout, in which an array's first axis is the rows."""
