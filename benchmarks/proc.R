# Prints pROC's seconds for cutoffs at 95% sensitivity and specificity, or for ci.sp with 2,000 resamples.
#
#   Rscript proc.R IN.csv cutoffs|ci
suppressMessages({library(pROC); library(data.table)})
args <- commandArgs(trailingOnly = TRUE)
rows <- fread(args[1])
task <- function() {
  curve <- roc(rows$disease, rows$marker, levels = c(0, 1), direction = "<")
  if (args[2] == "ci") {
    ci.sp(curve, sensitivities = 0.95, boot.n = 2000)
  } else {
    c(max(curve$thresholds[curve$sensitivities >= 0.95]), min(curve$thresholds[curve$specificities >= 0.95]))
  }
}
invisible(task())  # a warm-up, as ours has
cat(system.time(task())[["elapsed"]], "\n")
