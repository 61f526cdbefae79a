# Shared by the R drivers. JSON is written by hand so that they need no package but the one they time.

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

write_answer <- function(path, call_seconds, estimates, method, converged, log_likelihood = NULL) {
  fields <- c(
    sprintf('"call_seconds": [%s]', toString(call_seconds)),
    sprintf('"estimates": {%s}', paste(sprintf('"%s": %.12g', names(estimates), estimates), collapse = ", ")),
    sprintf('"method": "%s"', method),
    sprintf('"converged": %s', tolower(isTRUE(converged))),
    sprintf('"log_likelihood": %.12g', log_likelihood)
  )
  writeLines(sprintf("{%s}", paste(fields, collapse = ", ")), path)
}
