# Time JMbayes2 at its defaults on stacked start-stop rows, with a stratum for each event.
# Arguments: ANSWER COHORT CORES SEED RECURRENT, where RECURRENT is gap, calendar or no. The cohort's rows.csv
# has id, start, stop, status, treated and process; the marker is y, a straight line in year.

suppressPackageStartupMessages(library(JMbayes2))
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
recurrent <- if (arguments[5] == "no") FALSE else arguments[5]
visits <- read_cohort(arguments[2], "year")$visits
rows <- read.csv(file.path(arguments[2], "rows.csv"))
# jm takes the first stratum for the recurrent event.
rows$strata <- factor(rows$process, unique(rows$process))
rows <- rows[order(rows$id, rows$strata, rows$start), ]
Sys.setenv(OMP_NUM_THREADS = 1, OPENBLAS_NUM_THREADS = 1)

start <- proc.time()
mixed <- lme(y ~ year, visits, ~ year | id, control = lmeControl(opt = "optim"))
cox <- coxph(Surv(start, stop, status) ~ treated:strata(strata), data = rows)
fit <- jm(
  cox, mixed,
  time_var = "year", recurrent = recurrent, functional_forms = ~ value(y):strata,
  cores = as.integer(arguments[3]), seed = as.integer(arguments[4])
)
report <- summary(fit)
call_seconds <- (proc.time() - start)[["elapsed"]]
print(report)

shared <- if (is.character(recurrent)) list(frailty = by_term(fit$mcmc$alphaF)[[1]])
draws <- c(
  named_in("y", c(by_term(fit$mcmc$betas1), list(sigma = by_term(fit$mcmc$sigmas)[[1]]))),
  named_in("event", c(by_term(fit$mcmc$gammas), by_term(fit$mcmc$alphas), shared))
)
mixing <- diagnose(draws)
write_answer(arguments[1], call_seconds, sapply(draws, mean), chains_of(fit), mixing$converged, mixing = mixing)
