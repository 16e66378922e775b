# Save as .gitlab-ci.yml. docs/git.md lists the variables that it needs.
variables:
  GIT_SUBMODULE_STRATEGY: recursive

default:
  image: buildpack-deps:trixie-scm
  before_script:
    - curl --fail --silent --show-error --location --output /tmp/fleetd.tar.gz "$FLEETD_TARBALL"
    - echo "$FLEETD_TARBALL_SHA256  /tmp/fleetd.tar.gz" | sha256sum --check
    - tar --extract --file /tmp/fleetd.tar.gz --directory /usr/local --strip-components=1 --no-overwrite-dir

plan:
  stage: test
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - printenv FLEETD_PLANNER_TOKEN | fleetd login "$FLEETD_SERVER" --fingerprint "$FLEETD_FINGERPRINT"
    # A plan that fails says why, and the author needs that most.
    - status=0; fleetd plan --offline --out markdown >/tmp/plan.md || status=$?
    - |
      if [ -s /tmp/plan.md ]; then
        curl --fail --silent --show-error --output /dev/null \
          --header "PRIVATE-TOKEN: $COMMENT_TOKEN" --data-urlencode body@/tmp/plan.md \
          "$CI_API_V4_URL/projects/$CI_MERGE_REQUEST_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
      fi
    - exit "$status"

apply:
  stage: deploy
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  environment: fleet
  resource_group: fleet
  script:
    # Make this variable a protected one, so that no other branch gets it.
    - printenv FLEETD_OPERATOR_TOKEN | fleetd login "$FLEETD_SERVER" --fingerprint "$FLEETD_FINGERPRINT"
    - fleetd apply --yes
