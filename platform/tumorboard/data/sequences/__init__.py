"""Turns the MRI sequences of a study into one stack of slices, with the sequences as channels.

1. `study_files` decides from their names which files belong to one study, and `series` lists its series.
2. `layout_inference` finds the sequences and planes of a data set, which a model stores as a `layout`.
3. `selection` matches one study's series to a layout, and describes the result as a `stack`.
4. `stack_scan` decodes a stack, with `resampling` and `alignment`.
"""
