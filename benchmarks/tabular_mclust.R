# mclust, with its model chosen by BIC. Arguments: fitted rows, held-out rows, output file.
suppressMessages(library(mclust))
args <- commandArgs(trailingOnly = TRUE)
fitted <- read.table(args[1])
seconds <- system.time(fit <- Mclust(fitted, G = 1:12, verbose = FALSE))[["elapsed"]]
scores <- dens(read.table(args[2]), fit$modelName, fit$parameters, logarithm = TRUE)
cat(seconds, mean(scores), fit$classification, file = args[3])
