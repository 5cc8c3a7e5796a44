"""What operations are built from: maps, copies, reductions, selection, compaction, tiles and epilogues."""
