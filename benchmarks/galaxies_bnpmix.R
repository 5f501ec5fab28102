# The galaxy model in BNPmix. Arguments: data file, warm-up sweeps, kept sweeps, output file.
suppressMessages(library(BNPmix))
args <- commandArgs(trailingOnly = TRUE)
y <- scan(args[1], quiet = TRUE)
warmup <- as.integer(args[2])
mcmc <- list(niter = warmup + as.integer(args[3]), nburn = warmup, method = "MAR", model = "LS",
             hyper = FALSE, print_message = FALSE)
prior <- list(strength = 1, discount = 0, m0 = 20, k0 = 0.01, a0 = 2, b0 = 1)
set.seed(0)
run <- system.time(
  fit <- PYdensity(y, mcmc, prior, output = list(grid = 20, out_type = "CLUST"))
)[["elapsed"]]
cat(0, run, apply(fit$clust, 1, function(z) length(unique(z))), file = args[4])
