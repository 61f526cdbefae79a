# Time FastJM at its defaults on each cohort in turn. `cause` is 0, or the number of the event that happened.
# Arguments: ANSWER MARKER FIXED_FORMULA SURVIVAL_FORMULA TIME LME_OPTIMISER EVENT,EVENT COHORT...

suppressPackageStartupMessages(library(FastJM))
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
marker <- arguments[2]
time <- arguments[5]
events <- strsplit(arguments[7], ",")[[1]]

call_seconds <- c()
for (folder in arguments[-(1:7)]) {
  cohort <- read_cohort(folder, time)
  start <- proc.time()
  fit <- jmcs(
    cohort$visits, cohort$subjects, as.formula(arguments[3]), as.formula(paste("~", time, "| id")),
    as.formula(arguments[4]), jmcs_control(opt = arguments[6])
  )
  call_seconds <- c(call_seconds, (proc.time() - start)[["elapsed"]])
}

of_event <- function(k) {
  covariates <- fit[[paste0("gamma", k)]]
  names(covariates) <- sub("_[12]$", "", names(covariates))
  effects <- sprintf("ranef(%s)[%s", marker, c("Intercept", time))
  named_in(events[k], c(covariates, setNames(fit[[paste0("nu", k)]], effects)))
}
estimates <- c(
  named_in(marker, c(fit$beta, sigma = sqrt(fit$sigma))),
  unlist(lapply(seq_along(events), of_event)),
  random_line(marker, time, fit$Sig)
)
method <- sprintf("EM, %d iterations; %d pseudo-adaptive nodes a dimension", fit$iter, fit$quadpoint)
write_answer(arguments[1], call_seconds, estimates, method, fit$convergence == 1, fit$loglike)
