# Time JMbayes2's predict, tvAUC and tvBrier on PBC from landmark 3, and measure its Monte Carlo error.
# Arguments: ANSWER COHORT REPEATS. Starting workers costs more than they save, so cores = 1.

suppressPackageStartupMessages(library(JMbayes2))
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
repeats <- as.integer(arguments[3])
cohort <- read_cohort(arguments[2], "year")

prepare <- function(table, shift) {
  transform(table, dead = as.numeric(status == "dead"), drug = factor(drug), age = age - shift)
}
fit_with_age_less <- function(shift) {
  # jm finds its data by name.
  visits <<- prepare(cohort$visits, shift)
  subjects <<- prepare(cohort$subjects, shift)
  at_risk <<- transform(visits[visits$years > 3 & visits$year <= 3, ], years = 3, dead = 0)
  mixed <- lme(log(bili) ~ year, random = ~ year | id, data = visits)
  jm(coxph(Surv(years, dead) ~ age + drug, data = subjects), mixed, time_var = "year", cores = 1)
}
risks <- function(rows, times, ...) {
  found <- predict(fit, newdata = rows, process = "event", times = times, ...)
  with(found, data.frame(id, time = times, risk = pred, lower = low, upper = upp)[times > 3, ])
}
# tvBrier waits for worker processes that it starts anyway, so the processor's time counts if it is less.
fastest <- function(call) {
  once <- function() with(as.list(system.time(call(cores = 1))), min(elapsed, user.self + sys.self))
  median(replicate(repeats, once()))
}
accuracy <- function(measure) {
  function(...) measure(fit, newdata = visits, Tstart = 3, Thoriz = 5, type_weights = "IPCW", ...)
}
by_row <- function(table) setNames(table$risk, paste(table$id, table$time))

fit <- fit_with_age_less(0)
seconds <- c(
  predict = fastest(function(...) risks(at_risk, 5, ...)),
  auc = fastest(accuracy(tvAUC)),
  brier = fastest(accuracy(tvBrier)),
  one = fastest(function(...) risks(at_risk[at_risk$id == 2, ], c(5, 8), ...))
)
closely <- function() risks(at_risk, c(5, 8), n_samples = 2000, cores = 1)
as_given <- by_row(closely())

fit <- fit_with_age_less(mean(cohort$subjects$age))
centred <- by_row(closely())
runs <- lapply(1:5, function(seed) risks(at_risk, 5, cores = 1, seed = seed))
spread <- function(column) sqrt(mean(apply(sapply(runs, `[[`, column), 1, var)))
errors <- sapply(c("risk", "lower", "upper"), spread)

parts <- list(seconds = seconds, errors = errors, as_given = as_given, centred = centred)
writeLines(sprintf("{%s}", toString(sprintf('"%s": %s', names(parts), sapply(parts, json_object)))), arguments[1])
