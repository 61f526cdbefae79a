# Time JM at its defaults on each cohort in turn, with the two fits that it starts from.
# Arguments: ANSWER MARKER FIXED_FORMULA SURVIVAL_FORMULA TIME LME_OPTIMISER COHORT...

suppressPackageStartupMessages(library(JM))
script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
source(file.path(dirname(gsub("~+~", " ", script, fixed = TRUE)), "answer.R"))

arguments <- commandArgs(trailingOnly = TRUE)
marker <- arguments[2]
fixed <- as.formula(arguments[3])
survival <- as.formula(arguments[4])
time <- arguments[5]
random <- as.formula(paste("~", time, "| id"))
control <- lmeControl(opt = arguments[6])

call_seconds <- c()
for (folder in arguments[-(1:6)]) {
  cohort <- read_cohort(folder, time)
  start <- proc.time()
  # jointModel reads the formulas back from the calls, so these must hold their values.
  mixed <- eval(bquote(lme(.(fixed), random = .(random), data = cohort$visits, control = control)))
  cox <- eval(bquote(coxph(.(survival), data = cohort$subjects, x = TRUE)))
  fit <- jointModel(mixed, cox, timeVar = time, method = "weibull-PH-aGH")
  report <- summary(fit)
  call_seconds <- c(call_seconds, (proc.time() - start)[["elapsed"]])
}
print(report)

found <- fit$coefficients
association <- setNames(found$alpha, sprintf("value(%s)", marker))
estimates <- c(
  named_in(marker, c(found$betas, sigma = unname(found$sigma))),
  named_in("event", c(found$gammas, association, shape = unname(found$sigma.t))),
  random_line(marker, time, found$D)
)
method <- sprintf("maximum likelihood; %d pseudo-adaptive nodes a dimension", fit$control$GHk)
write_answer(arguments[1], call_seconds, estimates, method, fit$convergence == 0, fit$logLik)
