"""The one reader of tables of steps, whatever their container and producer.

A file goes through these modules in turn, once to be surveyed (`format`) and once to be read
(`unit`). `producer` lists what a format of its own can say differently.

    files, opening   files -> nested groups of arrays
    layouts          a group -> `StepArrays`: the arrays of one table
    recorders        `StepArrays` -> the same, with the conventions of a recorder that they show
    order            rows of one episode together, in the order of their steps
    marks, bounds    where episodes start, and how they end
    roles            the store's name for each array
    table            all of that as a `Table`, which cuts episodes
    beside           the frames of videos and images that lie beside the table
"""
