"""From the study to the laboratory: assay error, new reagent lots, and the size of the next study."""
