# Time rstanarm's stan_jm on the one-marker model of the PBC trial, with default priors and a core a chain.
# Arguments: ANSWER COHORT ITERATIONS BASELINE CHAINS SEED, where BASELINE is weibull or bs

suppressPackageStartupMessages({
  library(rstanarm)
  library(survival)
})
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
iterations <- as.integer(arguments[3])
baseline <- arguments[4]
chains <- as.integer(arguments[5])
seed <- as.integer(arguments[6])
cohort <- read_cohort(arguments[2], "year")
cohort$visits$log_bili <- log(cohort$visits$bili)
cohort$subjects$dead <- as.integer(cohort$subjects$status == "dead")

start <- proc.time()
fit <- stan_jm(
  log_bili ~ year + (year | id), cohort$visits, Surv(years, dead) ~ age + drug, cohort$subjects,
  time_var = "year", basehaz = baseline, chains = chains, cores = chains,
  iter = iterations, seed = seed, refresh = 0
)
call_seconds <- (proc.time() - start)[["elapsed"]]

draws <- as.matrix(fit)
marker <- c(Intercept = "Long1|(Intercept)", year = "Long1|year", sigma = "Long1|sigma")
event <- c(age = "Event|age", drugplacebo = "Event|drugplacebo", "value(bili)" = "Assoc|Long1|etavalue")
if (baseline == "weibull") event <- c(event, Intercept = "Event|(Intercept)", shape = "Event|weibull-shape")
means <- function(columns) setNames(colMeans(draws[, columns]), names(columns))
covariance <- matrix(means(grep("^Sigma", colnames(draws)))[c(1, 2, 2, 3)], 2)
estimates <- c(
  named_in("bili", means(marker)), named_in("event", means(event)), random_line("bili", "year", covariance)
)
by_chain <- as.array(fit)
columns <- c(named_in("bili", marker), named_in("event", event))
mixing <- diagnose(lapply(columns, function(column) by_chain[, , column]))
method <- sprintf(
  "NUTS; %d %s of %d iterations, smallest bulk ESS %.0f, largest R-hat %.3f",
  chains, ngettext(chains, "chain", "chains"), iterations, min(mixing$ess_bulk), max(mixing$r_hat)
)
write_answer(arguments[1], call_seconds, estimates, method, mixing$converged, mixing = mixing)
