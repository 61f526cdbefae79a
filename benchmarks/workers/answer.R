# Shared by the R drivers. JSON is written by hand so that they need no package for it.

read_cohort <- function(folder, time) {
  subjects <- read.csv(file.path(folder, "subjects.csv"))
  subjects <- subjects[order(subjects$id), ]
  visits <- merge(read.csv(file.path(folder, "visits.csv")), subjects, by = "id")
  list(subjects = subjects, visits = visits[order(visits$id, visits[[time]]), ])
}

named_in <- function(part, values) {
  setNames(values, paste0(part, "/", sub("(Intercept)", "Intercept", names(values), fixed = TRUE)))
}

random_line <- function(marker, time, covariance) {
  effects <- paste0(marker, ":", c("Intercept", time))
  terms <- c(sprintf("sd(%s)", effects), sprintf("cor(%s,%s)", effects[1], effects[2]))
  named_in("ranef", setNames(c(sqrt(diag(covariance)), cov2cor(covariance)[1, 2]), terms))
}

# Rank-normalised ESS and R-hat (Vehtari et al. 2021), as jmjax reports. Each term is iterations by chains.
# This is the benchmark's work and not the sampler's, so its time is taken off the process's.
diagnose <- function(draws) {
  start <- proc.time()
  ess_bulk <- sapply(draws, posterior::ess_bulk)
  r_hat <- sapply(draws, posterior::rhat)
  seconds <- (proc.time() - start)[["elapsed"]]
  list(ess_bulk = ess_bulk, r_hat = r_hat, converged = max(r_hat) < 1.05, seconds = seconds)
}

# Each term's draws, as iterations by chains.
by_term <- function(chains) {
  sapply(coda::varnames(chains), function(term) sapply(chains, function(x) x[, term]), simplify = FALSE)
}

chains_of <- function(fit) {
  with(fit$control, sprintf("%d chains of %d iterations, %d of burn-in", n_chains, n_iter, n_burnin))
}

json_object <- function(values) {
  numbers <- ifelse(is.finite(values), sprintf("%.12g", values), "NaN")
  sprintf("{%s}", toString(sprintf('"%s": %s', names(values), numbers)))
}

write_answer <- function(
  path, call_seconds, estimates, method, converged, log_likelihood = NULL, mixing = NULL
) {
  fields <- c(
    sprintf('"call_seconds": [%s]', toString(call_seconds)),
    sprintf('"estimates": %s', json_object(estimates)),
    sprintf('"method": "%s"', method),
    sprintf('"converged": %s', tolower(isTRUE(converged))),
    sprintf('"log_likelihood": %.12g', log_likelihood)
  )
  if (!is.null(mixing)) {
    fields <- c(
      fields,
      sprintf('"ess_bulk": %s', json_object(mixing$ess_bulk)),
      sprintf('"r_hat": %s', json_object(mixing$r_hat)),
      sprintf('"diagnosis_seconds": %.3f', mixing$seconds)
    )
  }
  writeLines(sprintf("{%s}", paste(fields, collapse = ", ")), path)
}
