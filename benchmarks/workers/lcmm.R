# Time lcmm's search over starts for two latent classes in paquid, with the one-class fit that it starts from.
# Arguments: ANSWER STARTS COHORT

suppressPackageStartupMessages({
  library(lcmm)
  library(survival)
})
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
visits <- read_cohort(arguments[3], "year")$visits
set.seed(1)

start <- proc.time()
pooled <- Jointlcmm(
  ist ~ year + cep, random = ~year, subject = "id", survival = Surv(years, status) ~ cep + male,
  hazard = "Weibull", data = visits, verbose = FALSE
)
fit <- gridsearch(
  Jointlcmm(
    ist ~ year + cep, mixture = ~year, random = ~year, subject = "id", ng = 2,
    survival = Surv(years, status) ~ cep + male, hazard = "Weibull", data = visits, verbose = FALSE
  ),
  rep = as.integer(arguments[2]), maxiter = 30, minit = pooled
)
seconds <- (proc.time() - start)[["elapsed"]]

method <- sprintf("gridsearch, %s starts of 30 iterations", arguments[2])
write_answer(arguments[1], seconds, c(classes = fit$ng), method, fit$conv == 1, fit$loglik)
