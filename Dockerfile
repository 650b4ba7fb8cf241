# `make image` builds the same image with no container engine.
ARG GO_IMAGE=golang:1.26

FROM --platform=$BUILDPLATFORM $GO_IMAGE AS build
WORKDIR /src
COPY go.mod go.sum ./
COPY cmd cmd
COPY driver driver
COPY fusenfs fusenfs
ARG TARGETARCH
ARG VERSION=devel
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /fusenfs ./cmd/fusenfs

FROM scratch
COPY --from=build /fusenfs /fusenfs
ENV PATH=/
USER 65532:65532
ENTRYPOINT ["/fusenfs"]
