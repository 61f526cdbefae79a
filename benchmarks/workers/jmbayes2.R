# Time JMbayes2 at its defaults, with the fits that it starts from, on a model written as jmjax writes it.
# Arguments: ANSWER COHORT CORES SEED TIME LME_OPTIMISER ITERATIONS (0: the default), then NAME KIND FORMULA
# for each marker and event. KIND is gaussian, bernoulli, poisson or event.
# Events share their covariates and take every marker's current value.

suppressPackageStartupMessages(library(JMbayes2))
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
cores <- as.integer(arguments[3])
seed <- as.integer(arguments[4])
time <- arguments[5]
control <- lmeControl(opt = arguments[6])
iterations <- as.integer(arguments[7])
lengths <- if (iterations) list(n_iter = iterations, n_burnin = iterations %/% 2L)
parts <- matrix(arguments[-(1:7)], nrow = 3)
kinds <- setNames(parts[2, ], parts[1, ])
formulas <- setNames(lapply(parts[3, ], as.formula, env = globalenv()), parts[1, ])
markers <- names(kinds)[kinds != "event"]
events <- names(kinds)[kinds == "event"]
covariates <- grep("^value\\(", labels(terms(formulas[[events[1]]])), value = TRUE, invert = TRUE)
cohort <- read_cohort(arguments[2], time)
# The chains' processes inherit this. They fill the cores already, and more threads would only slow them.
Sys.setenv(OMP_NUM_THREADS = 1, OPENBLAS_NUM_THREADS = 1)

# From its own start, mixed_model stops far from the optimum on counts as large as platelets.
count_start <- function(fixed, random) {
  logged <- lme(update(fixed, log(. + 0.5) ~ .), cohort$visits, random, na.action = na.omit, control = control)
  list(betas = fixef(logged), D = unclass(getVarCov(logged))[, , drop = FALSE])
}

# jm reads the formulas back from the calls, so these must hold their values.
fit_marker <- function(name) {
  fixed <- formulas[[name]]
  random <- eval(call("~", fixed[[3]][[3]][[2]]))
  fixed[[3]] <- fixed[[3]][[2]]
  eval(switch(kinds[[name]],
    gaussian = bquote(lme(.(fixed), cohort$visits, .(random), na.action = na.omit, control = control)),
    bernoulli = bquote(mixed_model(.(fixed), .(random), data = cohort$visits, family = binomial())),
    poisson = bquote(mixed_model(.(fixed), .(random), data = cohort$visits, family = poisson(),
      initial_values = .(count_start(fixed, random))
    ))
  ))
}

# A row for each subject and cause, as JMbayes2 takes competing events.
at_risk <- do.call(rbind, lapply(events, function(name) {
  outcome <- eval(formulas[[name]][[2]], cohort$subjects)
  cbind(cohort$subjects, until = outcome[, "time"], happened = outcome[, "status"], cause = name)
}))
at_risk$cause <- factor(at_risk$cause, events)
at_risk <- at_risk[order(at_risk$id, at_risk$cause), ]
survival <- reformulate(covariates, quote(Surv(until, happened)))
forms <- NULL
if (length(events) > 1) {
  survival <- update(survival, ~ (.):strata(cause))
  responses <- vapply(formulas[markers], function(formula) deparse(formula[[2]]), "")
  forms <- setNames(lapply(sprintf("~ value(%s):cause", responses), as.formula), responses)
}

start <- proc.time()
mixed <- lapply(markers, fit_marker)
cox <- eval(bquote(coxph(.(survival), data = at_risk)))
# Left alone, jm keeps one core idle.
fit <- jm(cox, mixed, time_var = time, functional_forms = forms, control = lengths, cores = cores, seed = seed)
report <- summary(fit)
call_seconds <- (proc.time() - start)[["elapsed"]]
print(report)

fixed_effects <- function(k) named_in(markers[k], by_term(fit$mcmc[[paste0("betas", k)]]))
scales <- sprintf("%s/sigma", names(kinds)[kinds == "gaussian"])
draws <- c(
  do.call(c, lapply(seq_along(markers), fixed_effects)),
  if (length(scales)) setNames(by_term(fit$mcmc$sigmas), scales),
  named_in("event", c(by_term(fit$mcmc$gammas), by_term(fit$mcmc$alphas)))
)
mixing <- diagnose(draws)
write_answer(arguments[1], call_seconds, sapply(draws, mean), chains_of(fit), mixing$converged, mixing = mixing)
