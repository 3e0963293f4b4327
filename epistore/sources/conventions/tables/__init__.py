"""The one reader of tables of steps, whichever container and program they come from.

A table is some arrays that have a row for each step, of one episode or of many. A file may hold
several, such as one in each HDF5 group. Each file goes through these modules twice: `format`
surveys it while the ingest is planned, and `unit` then reads its episodes.

    files, opening   files -> nested groups of arrays
    layouts          a group -> `StepArrays`: the arrays of one table, under the source's keys
    recorders        notices the files of DrQ-v2, Dreamer and others, whose rows need shifting
    order            brings the rows of each episode together, in the order of their steps
    marks, bounds    finds where episodes start and how they end
    roles            gives each array its name in the store
    table            holds the results as a `Table`, which cuts out episodes
    agreement        makes all tables of a source give the same fields

Videos and images that lie beside the tables have their own modules:

    cameras          finds them, and the table that each belongs to
    named_images     does the same for the images that a column names
    camera_plan      chooses the cameras of each unit
    matching         says which frame goes with which row
    camera_reader    adds the frames to the episodes

`options` has what a user can say of a table, and `producer` what a format such as `maniskill` can.
"""
