# Rscript glmer.R FOLDER FORMULA: fits train.csv, writes the risks of test.csv, and prints the seconds of the fit.
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
train <- read.csv(file.path(arguments[1], "train.csv"))
test <- read.csv(file.path(arguments[1], "test.csv"))
for (name in setdiff(names(Filter(is.numeric, train)), c("disease", "site"))) {
  test[[name]] <- (test[[name]] - mean(train[[name]])) / sd(train[[name]])
  train[[name]] <- as.vector(scale(train[[name]]))
}
seconds <- system.time(
  model <- suppressMessages(suppressWarnings(glmer(as.formula(arguments[2]), train, binomial)))
)[["elapsed"]]
risk <- predict(model, test, type = "response", allow.new.levels = TRUE)
write.csv(data.frame(risk = risk), file.path(arguments[1], "risk.csv"), row.names = FALSE)
cat(seconds, "\n")
