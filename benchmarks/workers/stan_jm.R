# Time one chain of rstanarm's stan_jm on the Weibull model of the PBC trial, with its default priors.
# Arguments: ANSWER COHORT ITERATIONS

suppressPackageStartupMessages({
  library(rstanarm)
  library(survival)
})
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
iterations <- as.integer(arguments[3])
cohort <- read_cohort(arguments[2], "year")
cohort$visits$log_bili <- log(cohort$visits$bili)
cohort$subjects$dead <- as.integer(cohort$subjects$status == "dead")

start <- proc.time()
fit <- stan_jm(
  log_bili ~ year + (year | id), cohort$visits, Surv(years, dead) ~ age + drug, cohort$subjects,
  time_var = "year", basehaz = "weibull", chains = 1, iter = iterations, seed = 1, refresh = 0
)
call_seconds <- (proc.time() - start)[["elapsed"]]

draws <- as.matrix(fit)
marker <- c(Intercept = "Long1|(Intercept)", year = "Long1|year", sigma = "Long1|sigma")
event <- c(
  Intercept = "Event|(Intercept)", age = "Event|age", drugplacebo = "Event|drugplacebo",
  shape = "Event|weibull-shape", "value(bili)" = "Assoc|Long1|etavalue"
)
means <- function(columns) setNames(colMeans(draws[, columns]), names(columns))
covariance <- matrix(means(grep("^Sigma", colnames(draws)))[c(1, 2, 2, 3)], 2)
estimates <- c(
  named_in("bili", means(marker)), named_in("event", means(event)), random_line("bili", "year", covariance)
)
ess <- min(apply(draws[, c(marker, event)], 2, rstan::ess_bulk))
r_hat <- max(apply(draws[, c(marker, event)], 2, rstan::Rhat))
method <- sprintf(
  "NUTS; 1 chain of %d iterations, smallest bulk ESS %.0f, largest R-hat %.3f", iterations, ess, r_hat
)
write_answer(arguments[1], call_seconds, estimates, method, r_hat < 1.05)
