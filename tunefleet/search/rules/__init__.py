"""The schedule spaces made of MetaSchedule rules: stock TVM's, and the plugins'."""
